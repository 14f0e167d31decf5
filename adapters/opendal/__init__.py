"""The OpenDAL adapter."""
