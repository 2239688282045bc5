"""Reading and deleting the parts of sharded checkpoints, without running code from them.

The file `ckpt_<n>.pth` holds a marker for each sharded tensor. Its entry 'parts' names a folder in
`parts/`, and has the checksums of the files there, which torch.distributed.checkpoint wrote.
"""

import contextlib
import io
import pickle
import shutil
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path

import torch

from padertrainer import _tensors
from padertrainer._types import Checkpoint, Untyped, UserValue

FOLDER = 'parts'
MARKER = '__in_the_parts__'
#: `joined`, with its options chosen.
Join = Callable[[Path, Checkpoint, Untyped], Checkpoint]


def new_name(file: str) -> str:
    """Return a unique folder name for the parts of `file`.

    If `file` is saved again, its earlier parts must stay intact until the new save is complete.
    """
    return f'{file}.{uuid.uuid4().hex[:12]}'


def checksum(path: Path) -> int:
    total = 0
    with open(path, 'rb') as file:
        while block := file.read(1 << 16):
            total = zlib.crc32(block, total)
    return total


def name_in(checkpoint: object) -> str | None:
    entry: Untyped = checkpoint.get('parts') if isinstance(checkpoint, dict) else None
    is_ours = isinstance(entry, dict) and entry.keys() == {'folder', 'checksums'}
    is_ours = is_ours and isinstance(entry['checksums'], dict)
    return Path(str(entry['folder'])).name if is_ours else None


def _folder(path: Path, checkpoint: Checkpoint) -> Path:
    return path.resolve().parent / FOLDER / str(name_in(checkpoint))


def damage(path: Path, checkpoint: Checkpoint) -> str | None:
    """Return what is wrong with the parts of the file at `path`."""
    for name, expected in checkpoint['parts']['checksums'].items() if name_in(checkpoint) else ():
        part = _folder(path, checkpoint) / Path(str(name)).name
        if not part.is_file():
            return f'its part {part} is gone'
        if checksum(part) != expected:
            return f'its part {part} does not match its checksum'
    return None


class _Record:
    """Stands for any class or function that the metadata names, and only keeps what it is given."""

    def __new__(cls, *arguments: object) -> '_Record':
        return super().__new__(cls)

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state: Untyped = state


class _Unpickler(pickle.Unpickler):
    """Reads `.metadata` safely. torch uses plain pickle, which calls whatever the file names."""

    def find_class(self, module: str, name: str) -> Untyped:
        if (module, name) == ('torch', 'Size'):
            return torch.Size
        if module.split('.')[0] in ('torch', 'pathlib'):
            return _Record
        raise pickle.UnpicklingError(f'it names {module}.{name}, which could run code')


class _Reader:
    """Reads one tensor at a time, and only those pieces of it that are asked for."""

    def __init__(self, folder: Path, checked: Checkpoint) -> None:
        metadata = _Unpickler(io.BytesIO((folder / '.metadata').read_bytes())).load().state
        self._folder, self._tensors = folder, metadata['state_dict_metadata']
        self._places: dict[str, dict[torch.Size, Checkpoint]] = {}
        for index, place in metadata['storage_data'].items():
            if (name := Path(place.state['relative_path']).name) not in checked:
                raise ValueError(f'it names the file {name}, which has no checksum')
            self._places.setdefault(index.state['fqn'], {})[index.state['offset']] = place.state

    def shape(self, key: str) -> torch.Size:
        return self._tensors[key].state['size']

    def _piece(self, place: Checkpoint) -> torch.Tensor:
        with open(self._folder / Path(place['relative_path']).name, 'rb') as file:
            file.seek(place['offset'])
            content = io.BytesIO(file.read(place['length']))
        return torch.load(content, weights_only=True, map_location='cpu')

    def rows(self, key: str, span: slice) -> torch.Tensor:
        places, result = self._places[key], None
        starts = sorted({offset[0] for offset in places})
        ends = dict(zip(starts, [*starts[1:], self.shape(key)[0]], strict=True))
        needed = [x for x in places if x[0] < span.stop and ends[x[0]] > span.start]
        for offset in needed or [max(places)]:  # without any row, a piece still tells the dtype
            piece = self._piece(places[offset])
            if result is None:
                result = piece.new_zeros(span.stop - span.start, *self.shape(key)[1:])
            piece = piece[max(span.start - offset[0], 0) : max(span.stop - offset[0], 0)]
            corner = (max(offset[0] - span.start, 0), *offset[1:])
            spans = zip(corner, piece.shape, strict=True)
            result[tuple(slice(start, start + size) for start, size in spans)] = piece
        assert result is not None
        return result


def joined(
    path: Path,
    checkpoint: Checkpoint,
    map_location: Untyped,
    mesh: Untyped = None,
    without: str = '',
) -> Checkpoint:
    """Put the tensors in place of the markers in `checkpoint`, and return it.

    With a `mesh` they are sharded, and only this rank's rows are read. The entry `without` is
    dropped unread.
    """
    folder = _folder(path, checkpoint)
    device = map_location if isinstance(map_location, (str, torch.device)) else 'cpu'
    checkpoint.pop(without, None)

    def read(key: str) -> torch.Tensor:
        shape = reader.shape(key)
        if mesh is None:
            return reader.rows(key, slice(0, shape[0])).to(device)
        return _tensors.from_rows(reader.rows(key, _tensors.own_span(shape[0])), shape, mesh)

    def fill(value: UserValue) -> UserValue:
        if isinstance(value, dict) and MARKER in value:
            return read(value[MARKER])
        if isinstance(value, dict):
            value.update({key: fill(item) for key, item in value.items()})
        return type(value)(map(fill, value)) if type(value) in (list, tuple) else value

    try:
        reader = _Reader(folder, checkpoint.pop('parts')['checksums'])
        return fill(checkpoint)
    except (pickle.UnpicklingError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f'{folder / ".metadata"} is refused: {error}') from error


def sweep(checkpoints: Path, saved: Checkpoint, peek: Callable[[Path], Checkpoint]) -> None:
    """After the commit of `saved`, delete the parts that no file in `checkpoints` needs."""
    by_file: dict[str, set[str]] = {}
    for folder in (checkpoints / FOLDER).glob('ckpt_*.pth.*'):
        by_file.setdefault(folder.name.rpartition('.')[0], set()).add(folder.name)
    if not by_file:
        return
    present = {path.name for path in checkpoints.glob('*.pth') if not path.is_symlink()}
    just_saved = saved['store']['links']['ckpt_latest.pth']
    needed = {name_in(saved)}
    for name in present - {just_saved}:
        if len(by_file.get(name, ())) == 1:
            needed |= by_file[name]
        elif name in by_file or not name.removeprefix('ckpt_').removesuffix('.pth').isdigit():
            # Read which folder the file needs. Its name does not tell if a killed save has left a
            # second folder, or if the file is a renamed copy.
            try:
                needed.add(name_in(peek(checkpoints / name)))
            except Exception:
                needed |= by_file.get(name, set())
    for name in set().union(*by_file.values()) - needed:
        with contextlib.suppress(OSError):
            shutil.rmtree(checkpoints / FOLDER / name)
