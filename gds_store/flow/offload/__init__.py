"""The implementation of `map_gpu`: items become batches, and batches go to processors."""
