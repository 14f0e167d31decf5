"""Plans, which say where a transfer's bytes lie, and the movers that carry them out."""
