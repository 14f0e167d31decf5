"""Dataflows: storage feeds operators, on CPUs and GPUs."""
