"""The save of a model's folder: its weights and its small files, whole or not at all.

Where one write turns the old model into the new, each file goes straight to its name. Otherwise
the files go by way of a record (`pending.py`). docs/formats.md has the layout and the steps.
"""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from gds_store.errors import NotFound, StoreError
from gds_store.formats.headers import safetensors
from gds_store.formats.save import pending
from gds_store.formats.save.model_names import (
    ADAPTER,
    MODEL,
    Name,
    Weights,
    kind_of,
    parse,
    with_token,
)
from gds_store.formats.save.parts import SavedPart, part_of, write, write_files
from gds_store.formats.save.pending import HIDDEN, Record, current_bytes
from gds_store.formats.save.permissions import Permissions, local_path, strictest
from gds_store.formats.save.replacement import FileSet, Replacement
from gds_store.runtime import order
from gds_store.store import Store
from gds_store.store.order import WriteOrder
from gds_store.store.together import together

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
# The files at which the libraries begin to read, in the order in which they look for them.
_CONFIGS = ("model_index.json", _ADAPTER_CONFIG, _CONFIG)

Action = Callable[[], object]


class ModelFolder(FileSet):
    """A model as its library would write it, and the folder where it replaces another.

    Args:
        texts: The small files, indexes among them, by their names in the folder.
        tensors: The files of weights, likewise.
    """

    # As `gs.save` has it for the same weights, so that the two take turns.
    prefix = f"{MODEL.plain_name}-"

    def __init__(
        self,
        store: Store,
        folder: str,
        texts: Mapping[str, bytes],
        tensors: Mapping[str, Sequence[SavedPart]],
    ) -> None:
        self.store, self.folder, self._texts, self._tensors = store, folder, texts, tensors
        self._weights = {found.weights for found in map(parse, tensors) if found}
        self._replaced, self._outdated = set(self._weights), set[str]()
        if _CONFIG in texts and any(weights.stem == MODEL.stem for weights in self._weights):
            # transformers would apply these to the new model.
            self._replaced.add(ADAPTER)
            self._outdated = {_ADAPTER_CONFIG, "generation_config.json"}
        self._configs = [name for name in _CONFIGS if name in texts]
        self.manifests = [folder + name for name in self._configs or tensors]

    def save(self) -> None:
        places = WriteOrder(self.store.service).places(
            *self._paths([MODEL.plain_name, MODEL.index_name])
        )
        replacement = Replacement(self)
        order.run(places, lambda: replacement.run(lambda: self._save(replacement)))

    def names(self) -> list[str]:
        """All that lie in the folder, and in those of its folders that get weights."""

        def listed(inner: str) -> list[str]:
            with suppress(NotFound):
                found = self.store.names(self.folder + inner, "")
                return [posixpath.join(inner, name) for name in found]
            return []

        folders = {"", *map(posixpath.dirname, self._tensors)}
        listings = together(self.store, *(partial(listed, inner) for inner in folders))
        return [name for listing in listings for name in listing]

    def is_data(self, name: str) -> bool:
        return name.startswith(HIDDEN) or (self._is_replaced(name) and kind_of(name) == "our shard")

    def named(self) -> set[str]:
        names, listing = set[str](), self.names()
        # The records come first, as one counts until its index is in place.
        for name, record in pending.records(self.store, self.folder, listing):
            names |= {name, *record.files.values(), *record.shards}
        # A bucket's listing is in order, so if it shows no record, none has become an index since.
        is_settled = self.store.remote and not any(name.startswith(HIDDEN) for name in listing)
        indexed = [w for w in self._replaced if w.index_name in listing or not is_settled]
        names = names.union(*together(self.store, *(partial(self._indexed, w) for w in indexed)))
        return set(self._paths(filter(self.is_data, names)))

    def _save(self, replacement: Replacement) -> None:
        names, token = self.names(), replacement.token
        permissions = strictest(self.store, self._paths(filter(self._is_replaced, names)))
        texts = {name: _with_tokens(name, text, token) for name, text in self._texts.items()}
        tensors = {with_token(name, token): parts for name, parts in self._tensors.items()}
        shards = {n: tensors.pop(n) for n in list(tensors) if kind_of(n) == "our shard"}
        changed = self._changed(texts, names)
        if (
            MODEL.index_name in texts
            and MODEL.plain_name in names
            and MODEL.index_name not in names
        ):
            with suppress(StoreError):
                self._index_plain_file(if_not_exists=True)
        replacement.written.update(self._paths(shards))
        write_files(self.store, {self.folder + n: p for n, p in shards.items()}, permissions)
        if self._takes_one_write(changed, names, token):
            texts = {name: texts[name] for name in changed}
            self._save_in_place(replacement, texts, tensors, self._removed(names), permissions)
        else:
            self._save_by_record(replacement, texts, tensors, list(shards), permissions)

    def _changed(self, texts: Mapping[str, bytes], names: list[str]) -> set[str]:
        old = list(texts.keys() & names)
        found = together(self.store, *(partial(self._read, name) for name in old))
        return texts.keys() - {n for n, text in zip(old, found, strict=True) if text == texts[n]}

    def _takes_one_write(self, changed: set[str], names: list[str], token: str) -> bool:
        """Whether all else that changes is of no concern to readers until then, or after."""
        if not self._configs:
            return True
        markers = filter(None, map(self.marker, names))
        has_company = any(other != token for other, _ in markers)
        if has_company or any(pending.records(self.store, self.folder, names)):
            return False
        outdated = self._outdated.intersection(names) - self._texts.keys()
        if not outdated.union(self._configs) & set(names):
            return True  # No model is there until its config is.
        are_weights_alone = not outdated and all(kind_of(name) == "index" for name in changed)
        overwrites_shards = any(kind_of(n) == "shard" and n.endswith(".bin") for n in self._tensors)
        return are_weights_alone and len(self._weights) == 1 and not overwrites_shards

    def _save_in_place(
        self,
        replacement: Replacement,
        texts: Mapping[str, bytes],
        tensors: Mapping[str, Sequence[SavedPart]],
        removed: list[str],
        permissions: Permissions | None,
    ) -> None:
        """Each file of weights is kept open, so that it appears only within the commit."""
        puts: dict[str, Action] = {
            name: partial(self._write_text, name, name, text, permissions)
            for name, text in texts.items()
        }

        def publish() -> None:
            self._put(puts, removed)
            if removed and not self.store.remote:
                replacement.sync()

        def write_next() -> None:
            if not (name := next((name for name in tensors if name not in puts), None)):
                return replacement.commit(publish)

            def hold(close: Action) -> None:
                puts[name] = close
                write_next()

            return write(self.store, self.folder + name, tensors[name], permissions, hold)

        write_next()

    def _save_by_record(
        self,
        replacement: Replacement,
        texts: Mapping[str, bytes],
        tensors: Mapping[str, Sequence[SavedPart]],
        shards: list[str],
        permissions: Permissions | None,
    ) -> None:
        start = HIDDEN + replacement.token
        hidden = {
            name: f"{start}-{number}-{posixpath.basename(name)}"
            for number, name in enumerate([*tensors, *texts])
        }
        replacement.written.update(self._paths([*hidden.values(), name := f"{start}.json"]))
        files = {self.folder + hidden[each]: parts for each, parts in tensors.items()}
        write_files(self.store, files, permissions)
        writes = (partial(self._write_text, n, hidden[n], t, permissions) for n, t in texts.items())
        together(self.store, *writes)

        def publish() -> None:
            for _, earlier in list(pending.records(self.store, self.folder, names := self.names())):
                self._carry_out(earlier)
                names = self.names()
            removed = self._removed(names)
            marks = {
                config: _mark(config, texts.get(config), name, hidden)
                for config in _CONFIGS
                if config in texts or config in removed
            }
            record = Record(marks, hidden, removed, shards)
            self.store.write(self.folder + name, record.encoded())
            self._carry_out(record)

        replacement.commit(publish)

    def _carry_out(self, record: Record) -> None:
        """It may be repeated, from wherever it stopped."""
        for name, text in record.marks.items():
            self.store.write(self.folder + name, text.encode())
        puts = {name: partial(self._copy, source, name) for name, source in record.files.items()}
        self._put(puts, record.removed)

    def _put(self, puts: Mapping[str, Action], removed: Sequence[str]) -> None:
        """Give the files their names, in an order that leaves the old weights or the new."""
        for chosen in _by_kind(puts, {None, "plain", "shard"}, {"index"}):
            together(self.store, *(puts[name] for name in chosen))
        removed, is_plain_again = (
            list(removed),
            MODEL.index_name in removed and MODEL.plain_name in puts,
        )
        if is_plain_again:
            removed.remove(MODEL.index_name)
            with suppress(StoreError):
                removed += [n for n in self._indexed(MODEL) if self.is_data(n)]
            self._index_plain_file(if_not_exists=False)
        for chosen in _by_kind(removed, {"index"}, {"plain"}, {"shard", "our shard", None}):
            together(self.store, *(partial(self.store.delete, p) for p in self._paths(chosen)))
        if is_plain_again and Name(MODEL, "our shard") not in map(parse, self.names()):
            self.store.delete(self.folder + MODEL.index_name)
        for name in reversed(_CONFIGS):
            if name in puts:
                puts[name]()
            elif name in removed:
                self.store.delete(self.folder + name)

    def _index_plain_file(self, *, if_not_exists: bool) -> None:
        """Without an index vLLM loads every *.safetensors, and so another model's shards too."""
        self.store.revalidate(path := self.folder + MODEL.plain_name)
        read = partial(self.store.read_bytes, path)
        header = safetensors.read_header(read, self.store.stat(path).size)
        index = {"metadata": {}, "weight_map": dict.fromkeys(header.tensors, MODEL.plain_name)}
        text = json.dumps(index, indent=2).encode()
        self.store.write(self.folder + MODEL.index_name, text, if_not_exists=if_not_exists)

    def _removed(self, names: list[str]) -> list[str]:
        """The old model's files. Shards with a token may be another save's, and are swept."""
        old = {n for n in names if self._is_replaced(n) and kind_of(n) != "our shard"}
        new = self._texts.keys() | {n for n in self._tensors if with_token(n, "") == n}
        return sorted((old | self._outdated.intersection(names)) - new)

    def _is_replaced(self, name: str) -> bool:
        return (found := parse(name)) is not None and found.weights in self._replaced

    def _indexed(self, weights: Weights) -> set[str]:
        if not (text := self._read(weights.index_name)):
            return set()
        shards = safetensors.read_index(lambda offset, nbytes: text, len(text)).values()
        return {posixpath.join(posixpath.dirname(weights.index_name), shard) for shard in shards}

    def _write_text(self, name: str, at: str, text: bytes, weights: Permissions | None) -> None:
        """As private as the file that it replaces, or if it is an index, as the old weights."""
        permissions = weights if kind_of(name) else strictest(self.store, [self.folder + name])
        write(self.store, self.folder + at, [part_of(text)], permissions)

    def _copy(self, source: str, target: str) -> None:
        """The source stays, as readers use it until the config is in place."""
        source, target = self._paths([source, target])
        if path := local_path(self.store, source):
            with suppress(OSError):  # Not every file system has hard links.
                Path(f"{path}.link").unlink(missing_ok=True)
                os.link(path, f"{path}.link")
                return self.store.rename(f"{source}.link", target)
        return self.store.copy(source, target)

    def _read(self, name: str) -> bytes | None:
        return current_bytes(self.store, self.folder + name)

    def _paths(self, names: Iterable[str]) -> list[str]:
        return [self.folder + name for name in names]


def _by_kind(names: Collection[str], *groups: set[str | None]) -> list[list[str]]:
    """The names of each group of kinds, but for the configs."""
    return [[n for n in names if kind_of(n) in kinds and n not in _CONFIGS] for kinds in groups]


def _with_tokens(name: str, text: bytes, token: str) -> bytes:
    if kind_of(name) != "index":
        return text
    index = json.loads(text)
    stored = {shard: with_token(shard, token) for shard in set(index["weight_map"].values())}
    index["weight_map"] = {tensor: stored[shard] for tensor, shard in index["weight_map"].items()}
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"


def _mark(name: str, text: bytes | None, record: str, hidden: Mapping[str, str]) -> str:
    """What a config holds while files take their names. No reader takes it for a mixed model.

    transformers can be sent to the hidden weights. vLLM cannot, and stops at the architecture.
    All others stop at a text that is no JSON.
    """
    notice = f"A save of this model has not finished. gds_store can load it, by {record}"
    weights = hidden.get(MODEL.plain_name) or hidden.get(MODEL.index_name)
    if not (name == _CONFIG and text and weights):
        return notice
    config = json.loads(text) | {"architectures": [notice], "transformers_weights": weights}
    return json.dumps(config, indent=2, sort_keys=True)
