"""Services: storage behind one small contract, with no knowledge of GPUs."""
