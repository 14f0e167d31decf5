"""Read and write any storage straight into GPU memory."""

__version__ = "0.1.0"
