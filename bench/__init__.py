"""Comparisons with other libraries. Run them as modules, such as `python -m bench.local`."""
