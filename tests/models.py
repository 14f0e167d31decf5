"""The real files that tests use. Run as a program it fetches them; tests only look in the cache."""

import sys
from pathlib import Path

WEIGHTS = "model.safetensors"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
# The weights come last.
FILES = {
    "gpt2": ("openai-community/gpt2", ["config.json", WEIGHTS]),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", ["config.json", WEIGHTS]),
    "t5": ("google-t5/t5-small", ["config.json", "generation_config.json", WEIGHTS]),
    "distilgpt2": (
        "distilbert/distilgpt2",
        ["config.json", "generation_config.json", *TOKENIZER, WEIGHTS],
    ),
}


def cached(name):
    """The path of a model's weights, or None."""
    from huggingface_hub import try_to_load_from_cache

    paths = [try_to_load_from_cache(FILES[name][0], file) for file in FILES[name][1]]
    return Path(paths[-1]) if all(isinstance(path, str) for path in paths) else None


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    for name, (repository, files) in FILES.items():
        try:
            for file in [] if cached(name) else files:
                hf_hub_download(repository, file)
        except Exception as error:
            print(f"Cannot fetch {name}, so its tests will skip: {error}", file=sys.stderr)
