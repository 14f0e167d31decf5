"""gds_store behind the interfaces of other libraries."""
