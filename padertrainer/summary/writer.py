"""tensorboardX's writer on a file that a killed job or a full disk cannot spoil.

tensorboardX's own file writer queues events for a thread. A kill then loses the last two minutes,
and a write error ends the thread, so that the next summary blocks for ever.
"""

import contextlib
import os
import socket
import struct
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import tensorboardX
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from padertrainer._event_files import event_files


class _EventFile:
    def __init__(self, folder: Path) -> None:
        self._warned = False
        self._step = -1
        self._open(folder)

    def _open(self, folder: Path) -> None:
        # TensorBoard reads files in the order of their names. Use a time stamp above all earlier
        # ones, even if this node's clock is behind.
        stamps = [path.name.split('.')[3] for path in event_files(folder)]
        stamp = max([int(time.time()), *(int(s) + 1 for s in stamps if s.isdecimal())])
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f'events.out.tfevents.{stamp}.{socket.gethostname()}'
        self._file = open(path, 'xb', buffering=0)  # noqa: SIM115
        self.path, self._size = path, 0
        self._append(Event(wall_time=time.time(), file_version='brain.Event:2'))

    def add_event(self, event: Any) -> None:
        # If the folder was moved or deleted, start a new event file.
        if event.step != self._step and not self.path.exists():
            previous = self._file
            with contextlib.suppress(OSError):
                self._open(self.path.parent)
                previous.close()
        self._step = event.step
        self._append(event)

    def _append(self, event: Any) -> None:
        data = event.SerializeToString()
        header = struct.pack('<Q', len(data))
        record = b''.join(part + struct.pack('<I', masked_crc32c(part)) for part in (header, data))
        try:
            if self._file.write(record) != len(record):
                raise OSError('the disk took only a part')
            self._size += len(record)
        except OSError as error:
            with contextlib.suppress(OSError):
                # Cut off the partial record, because readers would stop at it and miss all later
                # ones.
                self._file.seek(self._size)
                os.ftruncate(self._file.fileno(), self._size)
            if not self._warned:
                warnings.warn(
                    f'Summaries are lost: cannot write {self.path}: {error}. The run goes on. '
                    'Check the free space on that disk.',
                    stacklevel=2,
                )
            self._warned = True

    def get_logdir(self) -> str:
        return str(self.path.parent)

    def flush(self) -> None:
        """Nothing is buffered."""

    def close(self) -> None:
        self._file.close()


class _FileWriter(tensorboardX.FileWriter):
    def __init__(self, folder: Path) -> None:
        self.event_writer = _EventFile(folder)
        self._default_metadata: dict[str, Any] = {}


class Writer(tensorboardX.SummaryWriter):
    """A SummaryWriter whose events are in the file when the call returns."""

    default_bins: Any
    file_writer: Any

    def __init__(self, logdir: str) -> None:
        super().__init__(logdir)
        # Convert the bins once, or NumPy would convert them for each histogram.
        self.default_bins = np.array(self.default_bins)

    def _get_file_writer(self) -> Any:
        if self.file_writer is None:
            self.file_writer = _FileWriter(Path(self.logdir))
            self.all_writers = {self.logdir: self.file_writer}
        return self.file_writer

    def forget_from(self, step: int, reason: str) -> None:
        """Make readers drop what was logged so far at `step` and later."""
        log = SessionLog(status=SessionLog.START, msg=reason)
        self._get_file_writer().add_event(Event(session_log=log), step)
