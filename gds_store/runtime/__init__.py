"""The runtime: threads, futures and their order, cancellation, and the state of each process."""
