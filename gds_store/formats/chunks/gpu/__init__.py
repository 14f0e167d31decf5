"""Decoding chunks on a GPU: by nvCOMP, and by small kernels for all else."""
