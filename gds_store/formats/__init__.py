"""Arrays, models and tables in files."""
