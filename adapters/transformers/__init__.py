"""Models of Hugging Face's transformers, from any store."""

from ._pretrained import from_pretrained

__all__ = ["from_pretrained"]
