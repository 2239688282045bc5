"""The hidden folder in which `predict` collects the lines of its file."""

import contextlib
import io
import json
import os
import struct
import tempfile
import time
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from padertrainer._types import Checkpoint
from padertrainer.checkpoint import files, lock

#: A record is a batch's number, its digest and the size of its lines, then the lines, then a CRC.
_HEAD, _CRC = struct.Struct('<QQQ'), struct.Struct('<I')
_SECONDS_BETWEEN_SYNCS = 5.0


class PartialOutput:
    """Each rank of each job appends to a new part, so nothing is written after a torn record.

    All ranks call `appending`. The other methods are for rank 0, while it holds the lock.
    """

    def __init__(self, target: Path) -> None:
        self.target, self.folder = target, target.with_name(f'.{target.name}.partial')
        self._origin = self.folder / 'origin.json'

    def lock(self, stack: contextlib.ExitStack) -> None:
        stack.callback(self._remove_if_empty)
        try:
            stack.enter_context(lock.locked(self.folder))
        except RuntimeError:
            raise RuntimeError(
                f'Another job is writing {self.target}. Wait for it to end, or change `to`.'
            ) from None

    def _remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def _parts(self) -> list[Path]:
        return sorted(self.folder.glob('*.part'), reverse=True)

    def _records(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield the number, digest and lines of each whole record, those of later jobs first."""
        for path in self._parts():
            with open(path, 'rb') as file:
                end = os.fstat(file.fileno()).st_size
                while len(head := file.read(_HEAD.size)) == _HEAD.size:
                    number, digest, size = _HEAD.unpack(head)
                    lines = file.read(min(size, end))
                    if file.read(_CRC.size) != _CRC.pack(zlib.crc32(head + lines)):
                        break
                    yield number, digest, lines

    def read(self) -> tuple[Checkpoint, Sequence[int], int]:
        """Return what `start` was given, each batch's digest or 0, and a number for this job."""
        digests = array('Q')
        for number, digest, _ in self._records():
            digests.extend([0] * (number + 1 - len(digests)))
            digests[number] = digests[number] or digest
        origin = json.loads(self._origin.read_bytes()) if self._origin.exists() else {}
        return origin, digests, max((int(x.name[:8]) + 1 for x in self._parts()), default=0)

    def _clear(self) -> None:
        for path in [self._origin, *self._parts(), *self.folder.glob('*.tmp')]:
            path.unlink(missing_ok=True)

    def start(self, origin: Checkpoint) -> None:
        """Delete all records, and note which weights and data the next ones come from."""
        self._clear()
        files.write_bytes(self._origin, json.dumps(origin).encode())

    @contextlib.contextmanager
    def appending(self, job: int, rank: int) -> Iterator[Callable[[int, int, bytes], None]]:
        synced_at = time.monotonic()

        def append(number: int, digest: int, lines: bytes) -> None:
            nonlocal synced_at
            record = _HEAD.pack(number, digest, len(lines)) + lines
            file.write(record + _CRC.pack(zlib.crc32(record)))
            file.flush()
            if time.monotonic() - synced_at > _SECONDS_BETWEEN_SYNCS:  # the machine may fail too
                os.fsync(file.fileno())
                synced_at = time.monotonic()

        with open(self.folder / f'{job:08d}-{rank}.part', 'xb') as file:
            yield append

    def finish(self, wanted: np.ndarray, places: Callable[[int, int], Sequence[int]]) -> None:
        """Write the target from the batches whose entry in `wanted` is true, and delete the parts.

        `places(number, count)` gives the values by which the `count` lines of a batch are sorted.
        """
        keys, numbers, offsets = array('q'), array('q'), array('q')
        missing, merged = wanted.copy(), self.folder / 'merged.tmp'

        def write(file: BinaryIO) -> None:
            for line in np.lexsort((numbers, keys)):
                unsorted.seek(offsets[line])
                file.write(unsorted.readline())

        # Sort from one file, as there may be more parts than a process may have open.
        with tempfile.TemporaryFile(dir=self.folder) as unsorted:
            for number, _, content in self._records():
                if number < len(missing) and missing[number]:
                    missing[number], lines = False, io.BytesIO(content).readlines()
                    keys.extend(places(number, len(lines)))
                    for line in lines:
                        numbers.append(number)
                        offsets.append(unsorted.tell())
                        unsorted.write(line)
            if missing.any():
                raise RuntimeError(
                    f'{self.folder} lacks the outputs of {missing.sum()} batches. Make sure that '
                    'all machines see this folder and that nothing deletes it, and predict again.'
                )
            files.write_whole(merged, write)
        os.replace(merged, self.target)
        files.sync_folder(self.target.parent)
        self._clear()
