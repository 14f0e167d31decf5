"""Arrays in files: safetensors, .npy and .npz."""
