"""Arrays in chunks: the owner says where they lie, and we fetch, decode and place them."""
