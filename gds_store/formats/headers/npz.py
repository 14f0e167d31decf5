"""The arrays of a .npz file, which is a zip archive of .npy files."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Sequence

from gds_store.errors import FormatError
from gds_store.formats.headers import Stored, npy, quoted
from gds_store.formats.headers.zips import Archive, Compressed, Member

_READABLE = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class Arrays:
    """The arrays of an archive, by name. A member's header is read only when it is asked for."""

    def __init__(self, archive: Archive) -> None:
        self._archive, infos = archive, archive.infos
        self._infos = {i.filename.removesuffix(".npy"): i for i in infos if self._is_array(i)}
        self.names = self._infos.keys()
        if not self.names and not all(info.is_dir() for info in infos):
            raise FormatError("it is a zip archive, but holds no .npy file")

    def _is_array(self, info: zipfile.ZipInfo) -> bool:
        """Tools leave notes beside the arrays, and macOS a "._" twin of each."""
        if info.filename.endswith(".npy"):
            return not info.filename.startswith("__MACOSX/")
        is_plain = info.compress_type in _READABLE and not info.flag_bits & 1
        return is_plain and self._archive.read(info, 6) == b"\x93NUMPY"

    def find(self, names: Sequence[str]) -> Iterator[tuple[Stored, Compressed | None]]:
        """Each member's array, and the way to its bytes unless they lie in the file as they are."""
        infos = [self._infos[name] for name in names]
        members = self._archive.members(infos)
        for name, info in zip(names, infos, strict=True):
            try:
                member = next(members)
                yield self._stored(info, member), member.compressed
            except FormatError as error:
                raise FormatError(f"member {quoted(name)}: {error.cause}", fix=error.fix) from error

    def _stored(self, info: zipfile.ZipInfo, member: Member) -> Stored:
        file, (start, head, compressed) = self._archive.file, member
        if compressed:
            with compressed.opened(file) as expansion:
                stored = npy.read_header(expansion.read, info.file_size)
                if not stored.nbytes:
                    expansion.verify()
                return stored

        def read(offset: int, nbytes: int) -> bytes:
            if offset + nbytes <= len(head):
                return head[offset : offset + nbytes]
            return file.read(start + offset, nbytes)

        stored = npy.read_header(read, min(info.compress_size, file.size - start))
        checksum = None
        if stored.nbytes and stored.offset + stored.nbytes == info.compress_size:
            checksum = zlib.crc32(read(0, stored.offset)), info.CRC
        else:  # Reading the array would not check the member, whose header may be what is damaged.
            self._archive.verify(info)
        return stored._replace(offset=start + stored.offset, checksum=checksum)
