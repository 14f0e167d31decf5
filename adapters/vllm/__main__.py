"""`python -m gds_store.adapters.vllm URL [OPTIONS]` is `vllm serve` for a model in any store.

vLLM keeps URLs of buckets for loaders of its own, and so gets a local folder instead.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import closing

from gds_store import Store, StoreError
from gds_store.raw.clients import split_url
from gds_store.raw.pytorch import Mirror


def serve_arguments(words: list[str]) -> list[str]:
    """What follows `vllm`, for a URL and options of `vllm serve`. Of two values the last counts."""
    parser = argparse.ArgumentParser(
        prog="python -m gds_store.adapters.vllm",
        usage="%(prog)s URL [options of vllm serve]",
        allow_abbrev=False,
    )
    parser.add_argument("url", help="the model's folder, such as s3://bucket/model")
    parser.add_argument(
        "--model-loader-extra-config",
        "--model_loader_extra_config",
        type=json.loads,
        default={},
        metavar="JSON",
        help="the loader's settings",
    )
    if words and words[0].startswith("-") and words[0] not in ("-h", "--help"):
        parser.error("the URL comes first")
    given = parser.parse_known_args(words)[0]
    if not isinstance(settings := given.model_loader_extra_config, dict):
        parser.error("--model-loader-extra-config must be a JSON object")
    root, path = split_url(given.url)
    store = Store(root, options=settings.get("options"))
    with closing(Mirror((store, path), url=given.url)) as mirror:
        if not mirror.listing.is_complete:
            parser.error("the store cannot list the folder; give vllm serve the setting url")
        if mirror.origin.url is None and "url" not in settings:
            parser.error("vLLM would log the secret in this URL; keep it in the environment")
    ours = ["--served-model-name", mirror.name, "--load-format", "gds_store"]
    return ["serve", str(mirror.folder), *ours, *words[1:]]


if __name__ == "__main__":
    try:
        arguments = serve_arguments(sys.argv[1:])
    except StoreError as error:
        sys.exit(str(error))
    os.execv(sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments])
