"""The caller's memory and our own. CuPy is loaded in this package alone."""
