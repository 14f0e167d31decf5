"""A cache in GPU memory, in host memory and on a local disk."""
