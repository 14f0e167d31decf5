"""Tiers in GPU memory, host memory and on a disk. `layers.Cache` and `TensorCache` use them."""
