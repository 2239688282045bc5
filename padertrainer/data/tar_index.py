"""Where the items of a tar shard lie. A shard's headers are read once, and the result is cached."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from padertrainer import _console
from padertrainer.checkpoint.files import write_whole

_VERSION = 2
#: How gzip, bzip2, xz and zstd begin their files.
_COMPRESSED = (b'\x1f\x8b', b'BZh', b'\xfd7zXZ', b'(\xb5/\xfd')
#: A member of an archive, and the offset at which it ends.
_Member = tuple[tarfile.TarInfo, int]


@dataclasses.dataclass(eq=False)
class Shard:
    path: Path
    #: The file's size and time of modification when the index was last known to fit.
    stamp: tuple[int, int]
    #: Of the members' names and sizes, so that a copy of the shard has the same.
    checksum: int
    #: Like `checksum`, but also of the members' places and times.
    layout: int
    #: The starts and stops of the bytes that hold items. Files of an item that touch share a span.
    spans: np.ndarray
    #: Item `i` has the spans from `firsts[i]` to `firsts[i + 1]`.
    firsts: np.ndarray

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def spans_of(self, item: int) -> list[list[int]]:
        return self.spans[self.firsts[item] : self.firsts[item + 1]].tolist()

    def keys(self) -> list[str]:
        """The keys stay in the cache until they are needed, as they are larger than the index."""
        return self._indexed_again('keys')[0].tobytes().decode(errors='surrogateescape').split('\0')

    def confirm(self, stamp: tuple[int, int]) -> None:
        """Accept the file's new stamp, as after `touch`, if the index still fits."""
        self._indexed_again()
        self.stamp = stamp

    def _indexed_again(self, *names: str) -> list[np.ndarray]:
        with contextlib.suppress(ValueError):  # It is being written.
            checksums, *arrays = _cached(self.path, ['checksums', *names])
            if checksums[1] == self.layout:
                return arrays
        raise RuntimeError(
            f'The shard {self.path} has changed while it was in use. Start the script again, '
            'which indexes it anew.'
        )


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def key_and_suffix(member: tarfile.TarInfo) -> tuple[str, str]:
    """Split the name at the first dot after its folders."""
    folder, slash, name = member.name.rpartition('/')
    stem, _, suffix = name.partition('.')
    return folder + slash + stem, suffix.lower()


def index(path: Path) -> Shard:
    stamp = stamp_of(path.stat())
    checksums, spans, firsts = _cached(path, ['checksums', 'spans', 'firsts'])
    checksum, layout = checksums.tolist()
    return Shard(path, stamp, checksum, layout, spans, firsts)


def _cached(path: Path, names: Sequence[str]) -> list[np.ndarray]:
    """Return these arrays of the shard's index."""
    status = path.stat()
    # The time of the last status change also reveals a new file whose old times were put back.
    header = [_VERSION, *stamp_of(status), status.st_ctime_ns]
    home = Path(os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache')
    folder = home / 'padertrainer' / 'tar_indices'
    cache = folder / f'{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]}.npz'
    unreadable = contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)
    with unreadable, cache.open('rb') as file, np.load(file) as stored:
        if stored['header'].tolist() == header:
            return [stored[name] for name in names]
    arrays = {'header': np.array(header, np.int64), **_scan(path)}
    try:
        write_whole(cache, lambda file: np.savez(file, **arrays))  # type: ignore[arg-type]
    except OSError as error:
        warnings.warn(
            f'The index of the shards cannot be cached in {folder} ({error.strerror}), so each '
            'start builds it again. Set XDG_CACHE_HOME to a folder that you can write to.',
            stacklevel=1,
        )
    return [arrays[name] for name in names]


def _scan(path: Path) -> dict[str, np.ndarray]:
    with path.open('rb') as file:
        members = _of_items(_members(path, file))
    checksum = layout = 0
    items: dict[str, tuple[str, list[list[int]]]] = {}
    names = set()
    for member, end in members:
        if not member.isfile():
            raise ValueError(
                f'The shard {path} holds {member.name!r} only as a link. Write it again with '
                'tar --dereference --hard-dereference.'
            )
        key, suffix = key_and_suffix(member)
        plain = key.removeprefix('./')
        names.add((plain, suffix))
        _, spans = items.setdefault(plain, (key, []))
        if spans and spans[-1][1] == member.offset:
            spans[-1][1] = end
        else:
            spans.append([member.offset, end])
        checksum = zlib.crc32(f'{member.name!r} {member.size}'.encode(), checksum)
        layout = zlib.crc32(f'{checksum} {member.offset} {member.mtime}'.encode(), layout)
    if replaced := len(members) - len(names):
        _console.say(
            f'In the shard {path}, later files of the same name replace {replaced} of the '
            f'{len(members)} files.'
        )
    keys = '\0'.join(key for key, _ in items.values()).encode(errors='surrogateescape')
    return {
        'checksums': np.array([checksum, layout], np.int64),
        'spans': _compact([span for _, spans in items.values() for span in spans]),
        'firsts': _compact([0, *itertools.accumulate(len(spans) for _, spans in items.values())]),
        'keys': np.frombuffer(keys, np.uint8),
    }


def _compact(numbers: list[int] | list[list[int]]) -> np.ndarray:
    array = np.array(numbers, np.int64)
    return array.astype(np.min_scalar_type(array.max(initial=0)))


def _of_items(members: list[_Member]) -> list[_Member]:
    """Leave out folders, names without a suffix, and whatever is hidden."""
    files = []
    for member, end in members:
        parts = member.name.split('/')
        is_metadata = parts[0].startswith('__') and parts[0].endswith('__')
        if parts[-1].find('.') > 0 and not member.isdir() and not is_metadata:
            files.append((member, end, [x for x in parts[:-1] if x not in ('.', '..')]))
    # A folder that holds all files hides none of them. The corpus may have been in `~/.cache`.
    shared = len(os.path.commonprefix([folders for _, _, folders in files]))
    return [
        (member, end)
        for member, end, folders in files
        if not any(name.startswith('.') for name in folders[shared:])
    ]


def _members(path: Path, file: BinaryIO) -> list[_Member]:
    with contextlib.suppress(tarfile.ReadError), tarfile.open(fileobj=file, mode='r:') as archive:
        members = [(member, archive.offset) for member in archive]
        if _ends_at(archive.offset, file):
            return members
    file.seek(0)
    head = file.read(tarfile.BLOCKSIZE)
    # A tar file has the mark 'ustar', and pads its first name with zeros.
    is_padded = b'\0' * 8 in head[:100] and not head.startswith(_COMPRESSED)
    if not head or head[257:262] == b'ustar' or is_padded:
        raise ValueError(f'The shard {path} is cut off or damaged. Copy or write it again.')
    raise ValueError(
        f'The shard {path} is compressed, or no tar file. Only a plain tar file can be read in any '
        'order, so decompress it first, for example with gunzip.'
    )


def _ends_at(offset: int, file: BinaryIO) -> bool:
    """Return whether the archive's real end is here. tarfile also stops at a cut or bad header.

    The real end has two blocks of zeros, and more of them only up to the end of a record. Any
    further zeros are room that an unfinished download has reserved.
    """
    size = file.seek(0, os.SEEK_END)
    # `tar -b` sets a record size other than the usual one, as a rule a power of two.
    record = max(tarfile.RECORDSIZE, min(size & -size, 2**20) if offset else 0)
    file.seek(offset)
    is_short = tarfile.BLOCKSIZE <= size - offset < record + 2 * tarfile.BLOCKSIZE
    return is_short and not file.read().strip(b'\0')
