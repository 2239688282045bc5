"""Where the items of a tar shard begin. A shard is read through once, and the result is cached."""

import contextlib
import hashlib
import os
import tarfile
import warnings
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from padertrainer.checkpoint.files import write_whole

_VERSION = 1


class Shard(NamedTuple):
    path: Path
    #: The file's size and time of modification when it was indexed.
    stamp: tuple[int, int]
    #: Of the members' names and sizes, so that a copy of the shard has the same.
    checksum: int
    #: Item `i` lies between `offsets[i]` and `offsets[i + 1]`.
    offsets: np.ndarray


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def key_and_suffix(member: tarfile.TarInfo) -> tuple[str, str] | None:
    """Split the name at the first dot after its folders. Return None if it is part of no item."""
    folder, slash, name = member.name.rpartition('/')
    stem, dot, suffix = name.partition('.')
    top = member.name.partition('/')[0]
    if member.isdir() or not (stem and dot) or (top.startswith('__') and top.endswith('__')):
        return None
    return folder + slash + stem, suffix.lower()


def index(path: Path) -> Shard:
    status = path.stat()
    # The time of the last status change also reveals a new file whose old times were put back.
    header = [_VERSION, *stamp_of(status), status.st_ctime_ns]
    home = Path(os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache')
    folder = home / 'padertrainer' / 'tar_indices'
    cache = folder / f'{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]}.npy'
    numbers = np.array([])
    with contextlib.suppress(OSError, ValueError, EOFError):
        numbers = np.load(cache)
    if numbers[: len(header)].tolist() != header:
        numbers = np.array([*header, *_scan(path)], np.int64)
        try:
            write_whole(cache, lambda file: np.save(file, numbers))
        except OSError as error:
            warnings.warn(
                f'The index of the shards cannot be cached in {folder} ({error.strerror}), so each '
                'start builds it again. Set XDG_CACHE_HOME to a folder that you can write to.',
                stacklevel=1,
            )
    return Shard(path, stamp_of(status), int(numbers[len(header)]), numbers[len(header) + 1 :])


def _scan(path: Path) -> list[int]:
    """Return the checksum, the offset of each item, and the end of the last one."""
    with path.open('rb') as file:
        members, end = _members(path, file)
    checksum, offsets, last_key = 0, [], None
    suffixes: dict[str, set[str]] = {}
    for member in members:
        if (parts := key_and_suffix(member)) is None:
            continue
        key, suffix = parts
        if not member.isfile():
            raise ValueError(
                f'The shard {path} holds {member.name!r} only as a link. Write it again with '
                'tar --dereference --hard-dereference.'
            )
        if key not in suffixes or suffix in suffixes[key]:
            offsets.append(member.offset)
            suffixes[key] = set()
        elif key != last_key:
            raise ValueError(
                f'In the shard {path}, the files of the item {key!r} do not follow each other. '
                'Write it again with tar --sort=name.'
            )
        last_key = key
        suffixes[key].add(suffix)
        checksum = zlib.crc32(f'{member.name!r} {member.size}'.encode(), checksum)
    return [checksum, *offsets, end]


def _members(path: Path, file: BinaryIO) -> tuple[list[tarfile.TarInfo], int]:
    """Return the members, and the offset at which the last one ends."""
    with contextlib.suppress(tarfile.ReadError), tarfile.open(fileobj=file, mode='r:') as archive:
        members = archive.getmembers()
        # tarfile takes a cut or damaged header for the end. The real end has only zeros.
        file.seek(archive.offset)
        tail = file.read(2**16)
        if len(tail) >= tarfile.BLOCKSIZE and not tail.strip(b'\0'):
            return members, archive.offset
    file.seek(0)
    head = file.read(tarfile.BLOCKSIZE)
    # A tar file has the mark 'ustar', and pads its first name with zeros.
    if not head or head[257:262] == b'ustar' or b'\0' * 8 in head[:100]:
        raise ValueError(f'The shard {path} is cut off or damaged. Copy or write it again.')
    raise ValueError(
        f'The shard {path} is compressed, or no tar file. Only a plain tar file can be read in any '
        'order, so decompress it first, for example with gunzip.'
    )
