"""The save of a safetensors checkpoint, plain or sharded, whole or not at all.

A reader takes the plain file NAME if it exists, and else NAME.index.json. The order of the steps
here leaves it the old checkpoint or the new one wherever they stop. docs/formats.md has the layout.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from gds_store.errors import IsADirectory, NotFound, StoreError
from gds_store.formats.headers import safetensors
from gds_store.formats.save.parts import SavedPart, part_of, write, write_files
from gds_store.formats.save.permissions import Permissions, strictest
from gds_store.formats.save.replacement import FileSet, Replacement
from gds_store.runtime.workers import check_cancelled
from gds_store.store import Store
from gds_store.store.together import together

_NUMBERED = r"-\d{5,}-of-\d{5,}\.safetensors"
# How far a plain save looks for shards and claims where there is no index. If it listed all of a
# crowded folder, filling one would take quadratic time.
_GLANCE_ENTRIES = 256


class Shard(NamedTuple):
    """The tensors of one file of a checkpoint."""

    names: list[str]
    parts: list[SavedPart]


class Checkpoint(FileSet):
    """The files of the safetensors checkpoint at one key."""

    def __init__(self, store: Store, key: str) -> None:
        self._plain, self._index = key, key + safetensors.INDEX_SUFFIX
        self._name = key.rpartition("/")[2]
        self.store, self.folder, self.prefix = store, key.removesuffix(self._name), f"{self._name}-"
        self.manifests = self._plain, self._index

    def is_data(self, name: str) -> bool:
        # A killed save of release 0.2 may have left a ".deleting" file.
        ours = rf"{re.escape(self.prefix)}[0-9a-f]{{16}}({_NUMBERED}|\.deleting)"
        return bool(re.fullmatch(ours, name))

    def named(self) -> set[str]:
        """Those with our names or Hugging Face's. Any others may be shared with another model."""
        theirs = re.compile(re.escape(self._name.removesuffix(".safetensors")) + _NUMBERED)
        return {self.folder + n for n in self._indexed() if self.is_data(n) or theirs.fullmatch(n)}

    def replace_with_file(self, parts: list[SavedPart]) -> None:
        if any(together(self.store, partial(self.stat, self._index), self._shows_sharded_save)):
            replacement = Replacement(self)
            return replacement.run(lambda: self._save_file(replacement, parts))
        write(self.store, self._plain, parts)
        if self.stat(self._index):
            replacement = Replacement(self)
            replacement.run(lambda: replacement.commit(lambda: self._give_way(replacement)))
        return None

    def replace_with_shards(self, shards: Sequence[Shard], total_bytes: int) -> None:
        replacement = Replacement(self)
        replacement.run(lambda: self._save_shards(replacement, shards, total_bytes))

    def _shows_sharded_save(self) -> bool:
        with suppress(StoreError):  # A single file needs no right to list.
            entries = islice(self.store.list(self.folder), _GLANCE_ENTRIES)
            names = [entry.path.removeprefix(self.folder) for entry in entries]
            return any(
                self.is_data(n) or self.marker(n) for n in names if n.startswith(self.prefix)
            )
        return False

    def _save_file(self, replacement: Replacement, parts: list[SavedPart]) -> None:
        def commit(publish_file: Callable[[], None]) -> None:
            def publish() -> None:
                publish_file()
                check_cancelled()
                with replacement.tidying():  # The plain file hides it.
                    self.store.delete(self._index)

            replacement.commit(publish)

        permissions = None if replacement.old[0] else self._permissions()
        write(self.store, self._plain, parts, permissions, commit)

    def _give_way(self, replacement: Replacement) -> None:
        """To a sharded save that began and ended while the plain file was being written."""
        if self.stat(self._index) and self.stat(self._plain):
            self.store.delete(self._plain)
            replacement.sync()
            raise replacement.overtaken()

    def _save_shards(
        self, replacement: Replacement, shards: Sequence[Shard], total_bytes: int
    ) -> None:
        if (plain := replacement.old[0]) and plain.is_dir:
            raise IsADirectory("it is a directory", operation="save", path=self._plain)
        files, weight_map = {}, dict[str, str]()
        for number, (names, parts) in enumerate(shards, 1):
            name = f"{self.prefix}{replacement.token}-{number:05}-of-{len(shards):05}.safetensors"
            files[self.folder + name] = parts
            weight_map |= dict.fromkeys(names, name)
        contents = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        index = json.dumps(contents, indent=2).encode() + b"\n"
        if len(index) > safetensors.MAX_HEADER_BYTES:
            raise ValueError(f"the index would have {len(index)} bytes, more than readers take")
        replacement.written.update(files)
        write_files(self.store, files, permissions := self._permissions())

        def write_index() -> None:
            is_new = permissions and not self.stat(self._index)
            write(self.store, self._index, [part_of(index)], permissions if is_new else None)

        def publish() -> None:
            write_index()
            if self.stat(self._plain):
                check_cancelled()
                self.store.delete(self._plain)
                replacement.sync()
                # A plain save that was held up past its lock may have taken the index meanwhile.
                if not self.stat(self._index):
                    write_index()

        replacement.commit(publish)

    def _permissions(self) -> Permissions | None:
        if self.store.remote:
            return None
        shards = set[str]()
        with suppress(StoreError):
            shards = self._indexed()
        return strictest(self.store, [*self.manifests, *(self.folder + name for name in shards)])

    def _indexed(self) -> set[str]:
        self.store.revalidate(self._index)
        try:
            index = self.store.read_bytes(self._index, 0, safetensors.MAX_HEADER_BYTES, clamp=True)
        except NotFound:
            return set()
        return set(safetensors.read_index(lambda offset, nbytes: index, len(index)).values())
