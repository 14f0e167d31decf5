"""Services: storage behind one small contract, with no knowledge of GPUs."""

from gds_store.services.contract import Reader, Service, Writer

__all__ = ["Reader", "Service", "Writer"]
