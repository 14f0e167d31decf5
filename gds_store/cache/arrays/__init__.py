"""`TensorCache`: arrays by key, on the tiers."""
