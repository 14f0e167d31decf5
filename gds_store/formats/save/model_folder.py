"""The save of a model's folder: its weights and its small files, whole or not at all.

Where one write turns the old model into the new, each file goes straight to its name. Otherwise
the files go by way of a record (`pending.py`). docs/formats.md has the layout and the steps.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from gds_store.errors import NotFound, PermissionDenied, StoreError
from gds_store.formats.headers import safetensors
from gds_store.formats.save import pending
from gds_store.formats.save.model_names import (
    ADAPTER,
    ADAPTER_CONFIG,
    CONFIG,
    MODEL,
    Name,
    Weights,
    configs_among,
    is_config,
    kind_of,
    parse,
    with_token,
)
from gds_store.formats.save.parts import SavedPart, part_of, write, write_files
from gds_store.formats.save.pending import HIDDEN, HIDDEN_TEXTS, Record, current_bytes
from gds_store.formats.save.permissions import Permissions, local_path, strictest
from gds_store.formats.save.replacement import FileSet, Replacement
from gds_store.runtime import order
from gds_store.store import Store
from gds_store.store.order import WriteOrder
from gds_store.store.together import together

Action = Callable[[], object]


class ModelFolder(FileSet):
    """A model as its library would write it, and the folder where it replaces another.

    Args:
        texts: The small files, indexes among them, by their names in the folder.
        tensors: The files of weights, likewise. A tokenizer or a processor has none.
    """

    def __init__(
        self,
        store: Store,
        folder: str,
        texts: Mapping[str, bytes],
        tensors: Mapping[str, Sequence[SavedPart]],
    ) -> None:
        self.store, self.folder, self._texts, self._tensors = store, folder, texts, tensors
        self._take_turns(with_models=bool(tensors))
        self._weights = {found.weights for found in map(parse, tensors) if found}
        self._replaced, self._outdated = set(self._weights), set[str]()
        if CONFIG in texts and MODEL in self._weights:
            # transformers would apply these to the new model.
            self._replaced.add(ADAPTER)
            self._outdated = {ADAPTER_CONFIG, "generation_config.json"}
        self._configs = configs_among(texts)
        self.manifests = self._paths(self._configs or tensors)

    def save(self) -> None:
        names = [MODEL.plain_name, MODEL.index_name] if self._tensors else self._texts
        places = WriteOrder(self.store.service).places(*self._paths(names))
        order.run(places, self._replace if self._tensors else self._save_texts)

    def _take_turns(self, *, with_models: bool) -> None:
        """Choose the claims and hidden files. A model has those of `gs.save` for its weights."""
        self.prefix = f"{MODEL.plain_name}-" if with_models else HIDDEN_TEXTS
        self._hidden = HIDDEN if with_models else HIDDEN_TEXTS
        self._is_hidden = re.compile(rf"{re.escape(self._hidden)}[0-9a-f]{{16}}(-\d|\.json)").match

    def _replace(self) -> None:
        replacement = Replacement(self)
        replacement.run(partial(self._save, replacement))

    def _save_texts(self) -> None:
        """A tokenizer is saved with each checkpoint, and is seldom other than the one before."""
        old = {}
        with suppress(PermissionDenied):  # So a bucket calls what is missing, if it may not list.
            old = self._old_texts()
        changed = {name: text for name, text in self._texts.items() if old.get(name) != text}
        marks = [old[name] for name in self._configs if HIDDEN.encode() in old.get(name, b"")]
        # A model's unfinished save may hold these files too, and must not come after this one.
        self._take_turns(with_models=any(HIDDEN_TEXTS.encode() not in mark for mark in marks))
        if marks or (self._configs and len(changed) > 1 and changed.keys() & old):
            self._replace()
        else:
            self._put(self._text_puts(changed, None), [])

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
        is_shard = self._is_replaced(name) and kind_of(name) == "our shard"
        return is_shard or bool(self._is_hidden(name))

    def named(self) -> set[str]:
        names, listing = set[str](), self.names()
        # The records come first, as one counts until its index is in place.
        for name, record in self._records(listing):
            names |= {name, *record.files.values(), *record.shards}
        # A bucket's listing is in order, so if it shows no record, none has become an index since.
        is_settled = self.store.remote and not any(map(pending.is_record, listing))
        indexed = [w for w in self._replaced if w.index_name in listing or not is_settled]
        names = names.union(*together(self.store, *(partial(self._indexed, w) for w in indexed)))
        return set(self._paths(filter(self.is_data, names)))

    def _save(self, replacement: Replacement) -> None:
        names, token, old = replacement.listed, replacement.token, dict[str, bytes]()
        if names is None or any(replacement.old) or any(map(self._is_in_the_way, names)):
            names, old = together(self.store, self.names, self._old_texts)
        permissions = strictest(self.store, self._paths(filter(self._is_replaced, names)))
        texts = {name: _with_tokens(name, text, token) for name, text in self._texts.items()}
        tensors = {with_token(name, token): parts for name, parts in self._tensors.items()}
        shards = {n: tensors.pop(n) for n in list(tensors) if kind_of(n) == "our shard"}
        changed = {name for name, text in texts.items() if old.get(name) != text}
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

    def _is_in_the_way(self, name: str) -> bool:
        """Whether it tells of an earlier model or save. If none does, one listing is enough."""
        return any((self.marker(name), self._is_hidden(name), self._is_replaced(name)))

    def _old_texts(self) -> dict[str, bytes]:
        found = together(self.store, *(partial(self._read, name) for name in self._texts))
        return {n: text for n, text in zip(self._texts, found, strict=True) if text is not None}

    def _records(self, names: list[str]) -> list[tuple[str, Record]]:
        return list(pending.records(self.store, self.folder, filter(self._is_hidden, names)))

    def _takes_one_write(self, changed: set[str], names: list[str], token: str) -> bool:
        """Whether all else that changes is of no concern to readers until then, or after."""
        if not self._configs:
            return True
        markers = filter(None, map(self.marker, names))
        has_company = any(other != token for other, _ in markers)
        if has_company or not self._tensors or self._records(names):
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
        puts = self._text_puts(texts, permissions)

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
        start = self._hidden + replacement.token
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
            for _, earlier in self._records(names := self.names()):
                self._carry_out(earlier, {})
                names = self.names()
            removed = self._removed(names)
            marks = {
                config: _mark(config, texts.get(config), name, hidden)
                for config in configs_among([*texts, *removed])
            }
            record = Record(marks, hidden, removed, shards)
            self.store.write(self.folder + name, record.encoded())
            self._carry_out(record, self._text_puts(texts, permissions))

        replacement.commit(publish)

    def _carry_out(self, record: Record, at_hand: Mapping[str, Action]) -> None:
        """It may be repeated, from wherever it stopped. What is `at_hand` need not be copied."""
        marks = [
            partial(self.store.write, self.folder + name, text.encode())
            for name, text in record.marks.items()
        ]
        marks[0]()
        together(self.store, *marks[1:])
        puts = {name: partial(self._copy, source, name) for name, source in record.files.items()}
        self._put({**puts, **at_hand}, record.removed)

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
        configs = [
            puts.get(name) or partial(self.store.delete, self.folder + name)
            for name in configs_among([*puts, *removed])
        ]
        together(self.store, *configs[1:])
        together(self.store, *configs[:1])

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

    def _text_puts(
        self, texts: Mapping[str, bytes], weights: Permissions | None
    ) -> dict[str, Action]:
        return {n: partial(self._write_text, n, n, text, weights) for n, text in texts.items()}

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
    return [[n for n in names if kind_of(n) in kinds and not is_config(n)] for kinds in groups]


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
    if not (name == CONFIG and text and weights):
        return notice
    config = json.loads(text) | {"architectures": [notice], "transformers_weights": weights}
    return json.dumps(config, indent=2, sort_keys=True)
