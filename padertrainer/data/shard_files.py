"""Reading bytes from shards, with one limit on the open files of the whole process."""

import collections
import os
import weakref

from padertrainer.data import tar_index


class _OpenFile:
    """It has no position in the file, so forked workers and threads can share it."""

    def __init__(self, shard: tar_index.Shard) -> None:
        self.descriptor = os.open(shard.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def read(self, spans: list[list[int]]) -> bytes:
        return b''.join([os.pread(self.descriptor, stop - start, start) for start, stop in spans])


#: The files that were read last stay open, as opening one costs a round trip on a network disk.
_files: collections.OrderedDict[weakref.ref[tar_index.Shard], _OpenFile] = collections.OrderedDict()
_MOST_FILES = 512


def _file(shard: tar_index.Shard) -> _OpenFile:
    file = _files.pop(weakref.ref(shard), None)
    if file is None:
        # Leave most of the process's limit to the rest of the program.
        room = max(min(os.sysconf('SC_OPEN_MAX') // 4, _MOST_FILES), 8)
        while len(_files) >= room:
            _files.popitem(last=False)
        file = _OpenFile(shard)
    _files[weakref.ref(shard, _close)] = file
    return file


def _close(shard: weakref.ref[tar_index.Shard]) -> None:
    _files.pop(shard, None)


def read(shard: tar_index.Shard, item: int) -> bytes:
    """Return the item's files with their headers, which make a small archive."""
    file, spans = _file(shard), shard.spans_of(item)
    content = file.read(spans)
    if (stamp := tar_index.stamp_of(os.fstat(file.descriptor))) == shard.stamp:
        return content
    shard.confirm(stamp)
    return file.read(spans)  # The first read may have met a copy that was still under way.
