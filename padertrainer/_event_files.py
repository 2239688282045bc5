"""TensorBoard's event files, record by record."""

import math
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

#: The message of the event after which a rollback's steps are logged again.
BACK_OFF = 'back-off'


def event_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob('events.out.tfevents.*') if path.is_file())


def tag_of(name: str) -> str:
    """Return `name` as tensorboardX writes it."""
    return re.sub(r'[^-/\w.]', '_', name)


def read_events(
    path: str | os.PathLike[str], verify: bool = False, largest: float = math.inf
) -> Iterator[Any]:
    """Yield the events as protocol buffers. A last one that is half written is left out.

    Checking the content of large records is slow, and done only with `verify`. Without it, events
    of more than `largest` bytes are passed over.
    """
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    with open(path, 'rb') as file:
        length = os.fstat(file.fileno()).st_size
        while len(header := file.read(12)) == 12:
            damage = f'{path} is damaged near byte {file.tell()}.'
            size, checksum = struct.unpack('<QI', header)
            if checksum != masked_crc32c(header[:8]):
                raise ValueError(damage)
            if size > length:
                return
            if size > largest and not verify:
                file.seek(size + 4, os.SEEK_CUR)
                continue
            record = file.read(size + 4)
            if len(record) < size + 4:
                return
            if verify and record[size:] != struct.pack('<I', masked_crc32c(record[:size])):
                raise ValueError(damage)
            try:
                yield Event.FromString(record[:size])
            except DecodeError as error:
                raise ValueError(damage) from error
