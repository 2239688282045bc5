"""The one reader and the one writer of files with weights, in the formats that users have."""

import collections
import json
from pathlib import Path
from types import ModuleType

import torch

from padertrainer import _console
from padertrainer._checks import suggestion
from padertrainer._types import Checkpoint, Device, PathLike
from padertrainer.checkpoint import choosing, files, parts, slim
from padertrainer.checkpoint.weight_formats import format_of, shards_of

SUFFIXES = ('.safetensors', '.pth', '.pt')
#: What a Hugging Face folder may call its weights, in the order in which transformers looks.
_IN_A_FOLDER = [
    f'{name}{index}'
    for name in ('model.safetensors', 'pytorch_model.bin')
    for index in ('', '.index.json')
] + ['adapter_model.safetensors', 'adapter_model.bin']


def is_of_a_run(content: Checkpoint) -> bool:
    """Return whether a trainer has written `content`, be it ours or padertorch's."""
    is_marked = 'format_version' in content or {'iteration', 'optimizer'} <= content.keys()
    return is_marked and isinstance(content.get('model'), dict)


def file_at(path: PathLike) -> Path:
    """Return the file that `path` stands for. It may be a model's folder, or a run's."""
    path = Path(path).expanduser()
    if path.is_file():
        return path
    if (path / 'checkpoints').is_dir():
        [file] = choosing.choose(path / 'checkpoints', None)
        _console.say(f'Taking the weights from {file}.')
        return file
    for name in _IN_A_FOLDER:
        if (path / name).is_file():
            return path / name
    folder = path if path.is_dir() else path.parent
    suffixes = (*SUFFIXES, '.bin', '.ckpt')
    others = sorted(x.name for x in folder.glob('*') if x.suffix in suffixes)[:20]
    hint = suggestion(path.name, others) if others else 'Check the path.'
    if path.is_dir():
        raise FileNotFoundError(f'The folder {path} has no model.safetensors. Give a file. {hint}')
    raise FileNotFoundError(f'There is no checkpoint {path}. {hint}')


def read(
    path: Path,
    map_location: Device = 'cpu',
    weights_only: bool = True,
    join: parts.Join = parts.joined,
) -> Checkpoint:
    """Return the content of a file, or of all the files that an index names."""
    if format_of(path) != 'index':
        return _read_one(path, map_location, weights_only, join)
    content = {}
    for shard in shards_of(path):
        content.update(_read_one(shard, map_location, weights_only, join))
    return content


def _read_one(path: Path, map_location: Device, weights_only: bool, join: parts.Join) -> Checkpoint:
    kind = format_of(path)
    if kind == 'index':
        raise ValueError(f'The shard {path} holds JSON, and no weights. Download it again.')
    if kind == 'safetensors':
        library = _safetensors()
        try:
            with library.safe_open(path, 'pt') as file:
                content = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (no dict)
                left_out = json.loads((file.metadata() or {}).get(slim.IN_EXPORTS, '{}'))
        except library.SafetensorError as error:
            raise files.DamagedCheckpoint(f'{path} is damaged: {error}. Copy it again.') from error
    else:
        content = files.load(path, map_location, weights_only, join)
        if not isinstance(content, dict):
            name = type(content).__name__
            raise ValueError(f'{path} holds a {name}, and no weights by name. Save a state_dict().')
        left_out = getattr(content, '_metadata', {}).get('', {}).get(slim.IN_EXPORTS, {})
    content.update({key: slim.Checksum(value) for key, value in left_out.items()})
    return content


def write(weights: Checkpoint, path: Path) -> None:
    """Write tensors by name. Checksums go into the metadata, where other readers ignore them."""
    left_out = {key: str(x) for key, x in weights.items() if isinstance(x, slim.Checksum)}
    tensors = collections.OrderedDict((k, x) for k, x in weights.items() if k not in left_out)
    if path.suffix != '.safetensors':
        vars(tensors)['_metadata'] = {'': {slim.IN_EXPORTS: left_out}}
        return files.write_whole(path, lambda file: torch.save(tensors, file))
    seen = set()
    # safetensors holds only dense tensors that share no memory.
    for key, tensor in tensors.items():
        tensors[key] = tensor = tensor.to_dense().contiguous()
        if (memory := tensor.untyped_storage().data_ptr()) in seen:
            tensors[key] = tensor.clone()
        seen.add(memory)
    metadata = {'format': 'pt', **({slim.IN_EXPORTS: json.dumps(left_out)} if left_out else {})}
    try:
        content = _safetensors().torch.save(tensors, metadata=metadata)
    except KeyError as error:
        raise ValueError(f'safetensors cannot hold {error}. Export to a .pth file.') from error
    files.write_bytes(path, content)


def _safetensors() -> ModuleType:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError('This format needs safetensors: pip install safetensors') from error
    return safetensors
