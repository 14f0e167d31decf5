"""`make gpu-wheels` and `make gpu-report`. These modules need only the standard library and pip."""
