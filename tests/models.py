"""The real files that tests use. Run as a program it fetches them; tests only look in the cache."""

import sys
from pathlib import Path

FILES = {"gpt2": ("openai-community/gpt2", "model.safetensors")}


def cached(name):
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(*FILES[name])
    return Path(path) if isinstance(path, str) else None


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    for name, where in FILES.items():
        try:
            cached(name) or hf_hub_download(*where)
        except Exception as error:
            print(f"Cannot fetch {name}, so its tests will skip: {error}", file=sys.stderr)
