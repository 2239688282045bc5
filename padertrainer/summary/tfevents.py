"""Reading event files."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from padertrainer._checks import one_of

__all__ = ['load_events_as_dict']


def event_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob('events.out.tfevents.*') if path.is_file())


def read_events(path: str | os.PathLike[str], verify: bool = False) -> Iterator[Any]:
    """Yield the events as protocol buffers. A last one that is half written is left out.

    Checking the content of large records is slow, and done only with `verify`.
    """
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    with open(path, 'rb') as file:
        while len(header := file.read(12)) == 12:
            damage = f'{path} is damaged near byte {file.tell()}.'
            size, checksum = struct.unpack('<QI', header)
            if checksum != masked_crc32c(header[:8]):
                raise ValueError(damage)
            record = file.read(min(size + 4, os.fstat(file.fileno()).st_size))
            if len(record) < size + 4:
                return
            if verify and record[size:] != struct.pack('<I', masked_crc32c(record[:size])):
                raise ValueError(damage)
            try:
                yield Event.FromString(record[:size])
            except DecodeError as error:
                raise ValueError(damage) from error


def _to_dict(value: Any) -> Any:
    if hasattr(value, 'ListFields'):
        return {field.name: _to_dict(item) for field, item in value.ListFields()}
    return value if isinstance(value, (str, bytes, int, float)) else [_to_dict(x) for x in value]


def load_events_as_dict(path: str | os.PathLike[str], backend: str = 'tbX') -> Iterator[Any]:
    """Yield each event of a file as a nested dict. Both backends use the same reader."""
    one_of('backend', backend, ('tbX', 'tf'))
    return (_to_dict(event) for event in read_events(path))
