"""A dataset over tar files in webdataset's layout."""

import bisect
import collections
import glob
import io
import itertools
import os
import re
import tarfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from padertrainer import _console, _ranks
from padertrainer._checks import whole
from padertrainer._types import PathLike, UserValue
from padertrainer.data import tar_index


class TarShards:
    """The items in tar files, with a length and indices. Nothing is extracted to disk.

    The files of a shard that share a name up to its first dot are one item. `a.flac` and `a.txt`
    give ``{'__key__': 'a', 'flac': b'...', 'txt': b'...'}``. Of two files with the same name the
    later one counts, as when tar extracts them. Hidden files and folders are passed over.

    The first use of a shard reads its headers, and caches an index in `~/.cache/padertrainer`, or
    under `$XDG_CACHE_HOME`. A shard that has changed since is indexed again.

    :param paths: A list of tar files, a folder of them, or a pattern such as ``'train-*.tar'``
        or ``'train-{000..127}.tar'``.
    :param decode: Called with that dict whenever an item is read. Its result is the item.
    :param open_shards: A :class:`Loader` shuffles the shards, and then the items of this many
        shards at a time. More shuffle better, and fewer are kinder to a network disk.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        decode: Callable[[dict[str, UserValue]], UserValue] | None = None,
        *,
        open_shards: int = 8,
    ) -> None:
        if decode is not None and not callable(decode):
            raise TypeError(f'decode={decode!r} is not callable. Give a function of a dict.')
        self.decode, self.open_shards = decode, whole('open_shards', open_shards, 1)
        files = _files(paths)
        # Each rank begins elsewhere, and then finds the indices that the others have cached.
        start = len(files) * _ranks.rank() // _ranks.world_size()
        queue = _console.bar(files[start:] + files[:start], desc='Indexing', delay=2, leave=False)
        shards = {file: tar_index.index(file) for file in queue}
        self._shards = tuple(shards[file] for file in files if len(shards[file]))
        if not self._shards:
            raise ValueError(
                f'The shards, such as {files[0]}, hold no items. Their files need names with a '
                "suffix, such as 'a.flac' and 'a.txt'."
            )
        #: The index of each shard's first item, followed by the number of all items.
        self.bounds = (0, *itertools.accumulate(map(len, self._shards)))

    def __len__(self) -> int:
        return self.bounds[-1]

    def __iter__(self) -> Iterator[UserValue]:
        # Without this method, an IndexError in `decode` would silently end a loop over the items.
        return (self[index] for index in range(len(self)))

    def keys(self) -> list[str]:
        """Return each item's ``'__key__'``, in the order of the items, without reading any item."""
        return list(itertools.chain.from_iterable(shard.keys() for shard in self._shards))

    def checksums(self) -> list[int]:
        return [shard.checksum for shard in self._shards]

    def __getitem__(self, index: int) -> UserValue:
        index = range(len(self))[index]
        number = bisect.bisect_right(self.bounds, index) - 1
        item = _unpack(_read(self._shards[number], index - self.bounds[number]))
        if self.decode is None:
            return item
        key, suffixes = item['__key__'], list(item)[1:9]  # `decode` may change the dict
        try:
            return self.decode(item)
        except Exception as error:  # It keeps its type, as a user may catch it to skip the item.
            note = (
                f'decode has failed on the item {key!r} of the shard {self._shards[number].path}. '
                f"Its files have the suffixes {suffixes}, which begin at each name's first dot."
            )
            vars(error).setdefault('__notes__', []).append(note)  # Python 3.10 has no `add_note`
            raise


class _OpenFile:
    """An open shard. It keeps no position, so forked workers and threads can share it."""

    def __init__(self, shard: tar_index.Shard) -> None:
        self.descriptor = os.open(shard.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def read(self, spans: list[list[int]]) -> bytes:
        return b''.join([os.pread(self.descriptor, stop - start, start) for start, stop in spans])


#: The files that were read last stay open, as opening one costs a round trip on a network disk.
#: The limit on their number holds for the whole process.
_open_files: collections.OrderedDict[weakref.ref[tar_index.Shard], _OpenFile] = (
    collections.OrderedDict()
)
_MOST_FILES = 512


def _opened(shard: tar_index.Shard) -> _OpenFile:
    file = _open_files.pop(weakref.ref(shard), None)
    if file is None:
        # Leave most of the process's limit to the rest of the program.
        room = max(min(os.sysconf('SC_OPEN_MAX') // 4, _MOST_FILES), 8)
        while len(_open_files) >= room:
            _open_files.popitem(last=False)
        file = _OpenFile(shard)
    _open_files[weakref.ref(shard, _close)] = file
    return file


def _close(shard: weakref.ref[tar_index.Shard]) -> None:
    _open_files.pop(shard, None)


def _read(shard: tar_index.Shard, item: int) -> bytes:
    """Return the item's files with their headers, which make a small archive."""
    file, spans = _opened(shard), shard.spans_of(item)
    content = file.read(spans)
    if (stamp := tar_index.stamp_of(os.fstat(file.descriptor))) == shard.stamp:
        return content
    shard.confirm(stamp)
    return file.read(spans)  # The first read may have met a copy that was still under way.


def _unpack(content: bytes) -> dict[str, UserValue]:
    item: dict[str, UserValue] = {}
    with tarfile.TarFile(fileobj=io.BytesIO(content)) as archive:
        for member in archive:
            key, suffix = tar_index.key_and_suffix(member)
            item.setdefault('__key__', key)
            item[suffix] = content[member.offset_data : member.offset_data + member.size]
            if member.issparse() and (file := archive.extractfile(member)):
                item[suffix] = file.read()  # tar --sparse has left out the runs of zeros
    return item


def _files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    if isinstance(paths, (str, os.PathLike)):
        paths = [paths]
    elif not isinstance(paths, Sequence):  # such as Path.glob, whose order differs between disks
        paths = sorted(paths, key=os.fspath)
    files = [file.absolute() for path in paths for file in _expand(os.path.expanduser(path))]
    if not files:
        raise ValueError('paths is empty. Give at least one tar file.')
    return files


def _expand(path: str) -> list[Path]:
    if os.path.isfile(path):
        return [Path(path)]
    if '://' in path or path.startswith('pipe:'):
        raise ValueError(f'paths has {path!r}, which is no file. Download or mount the shards.')
    if match := re.fullmatch(r'(.*?)\{(\d+)\.\.(\d+)\}(.*)', path):
        head, first, last, tail = match.groups()
        numbers = range(int(first), int(last) + 1)
        return [file for n in numbers for file in _expand(f'{head}{n:0{len(first)}}{tail}')]
    pattern = os.path.join(glob.escape(path), '*.tar') if os.path.isdir(path) else path
    found = _tar_files(pattern[:-4]) if pattern.lower().endswith('.tar') else glob.glob(pattern)
    if not found:
        raise FileNotFoundError(
            f'The shard {pattern} is missing. Copy it there, or take it out of paths.'
        )
    return [Path(file) for file in sorted(found)]


def _tar_files(pattern: str) -> list[str]:
    """Return the files that match `pattern` up to a tar file's ending, in upper or lower case."""

    def ending_in(ending: str) -> list[str]:
        return glob.glob(pattern + re.sub('[a-z]', lambda x: f'[{x[0]}{x[0].upper()}]', ending))

    found = ending_in('.tar')
    plain = {file[:-4] for file in found}
    # Include the shards that are still compressed, so that they get an error and are not lost.
    for ending in ('.tar.gz', '.tgz', '.tar.bz2', '.tar.xz', '.tar.zst'):
        found += [file for file in ending_in(ending) if file[: -len(ending)] not in plain]
    return found
