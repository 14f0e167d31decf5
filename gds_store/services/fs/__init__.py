"""The local file system, and the I/O engine that the host and bounce routes share."""
