"""What `cp`, `sync` and `rm` share: trees, copies of files, and the order in which they land."""
