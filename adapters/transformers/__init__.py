"""Models of Hugging Face's transformers, PEFT and diffusers, in any store."""

from gds_store.raw import need as _need

_need("torch", "gds_store.adapters.transformers", "torch")
_need("transformers", "gds_store.adapters.transformers", "transformers")

from ._folder import local_folder
from ._pretrained import from_pretrained
from ._save import save_pretrained

__all__ = ["from_pretrained", "local_folder", "save_pretrained"]
