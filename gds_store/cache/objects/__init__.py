"""The inside of `layers.Cache`: blocks of objects, on the tiers."""
