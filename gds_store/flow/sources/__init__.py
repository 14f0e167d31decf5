"""The sources of a flow's items."""
