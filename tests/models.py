"""The real files that tests use. Run as a program it fetches them; tests only look in the cache."""

import sys
from pathlib import Path

WEIGHTS = "model.safetensors"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
# The weights come last, so that the others are there once they are.
FILES = {
    "gpt2": ("openai-community/gpt2", [WEIGHTS]),
    "distilgpt2": (
        "distilbert/distilgpt2",
        ["config.json", "generation_config.json", *TOKENIZER, WEIGHTS],
    ),
}


def cached(name):
    """The path of a model's weights, or None."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(FILES[name][0], WEIGHTS)
    return Path(path) if isinstance(path, str) else None


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    for name, (repository, files) in FILES.items():
        try:
            for file in [] if cached(name) else files:
                hf_hub_download(repository, file)
        except Exception as error:
            print(f"Cannot fetch {name}, so its tests will skip: {error}", file=sys.stderr)
