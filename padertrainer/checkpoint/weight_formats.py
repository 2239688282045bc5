"""Telling a weight file's format from its content, and finding the shards that an index names."""

import codecs
import contextlib
import json
import zipfile
from pathlib import Path
from typing import Literal

from padertrainer.checkpoint import files

Format = Literal['torch', 'safetensors', 'index']
#: An index has a line for each tensor, and very few lists and objects. Other JSON files can take
#: gigabytes of memory to parse.
_MOST_BYTES, _MOST_CONTAINERS = 50_000_000, 500


def format_of(path: Path) -> Format:
    """Return the format, or raise an error that says what else the file is. Any suffix will do."""
    head = files.first_bytes(path)
    if head[4:9] == b'\0\0\0\0{':  # The length of a header in eight bytes, and then that header.
        return 'safetensors'
    if head.removeprefix(codecs.BOM_UTF8).lstrip()[:1] in (b'{', b'['):
        return 'index'
    if head.startswith(b'PK'):
        _check_archive(path, head)
    elif len(head.strip(b'\0')) > 8 and not (files.is_legacy(head) or files.is_lfs_pointer(head)):
        raise ValueError(
            f'{path} is written neither by torch.save nor by safetensors: it begins with '
            f'{head[:16]!r}. Convert it with the program that wrote it, or download it again.'
        )
    return 'torch'  # `files.load` explains a file that is cut off, empty or only a pointer.


def _check_archive(path: Path, head: bytes) -> None:
    names = []
    # An archive that cannot be listed is left to `files.load`, which tells damage from a bad read.
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        names = [Path(name).name for name in archive.namelist()]
    if 'constants.pkl' in names:
        raise ValueError(
            f'{path} is a TorchScript program, and no file of weights by name. If you trust it, '
            'convert it with torch.save(torch.jit.load(path).state_dict(), new_path).'
        )
    if names and 'data.pkl' not in names and b'data.pkl' not in head:
        raise ValueError(
            f'{path} is a zip archive of {names[:3]}, which torch.save has not written. Unpack it, '
            'or convert it with the program that wrote it.'
        )


def shards_of(index: Path) -> list[Path]:
    """Return the files of a model whose weights are split, as Hugging Face writes them."""
    names, folder = _names_in(index), _folder_of(index)
    for name in names:
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f'{index} names {folder / name}, which is missing. Copy all shards.'
            )
    return [folder / name for name in names]


def _names_in(index: Path) -> list[str]:
    with index.open('rb') as file:
        text = file.read(_MOST_BYTES + 1)
    cause = "its 'weight_map' cannot be read"
    if len(text) > _MOST_BYTES:
        cause = f'it is larger than {_MOST_BYTES // 10**6} MB'
    elif text.count(b'[') + text.count(b'{') > _MOST_CONTAINERS:
        cause = f'it nests or holds more than {_MOST_CONTAINERS} lists and objects'
    elif b'"weight_map"' in text:
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            names = list(dict.fromkeys(json.loads(text)['weight_map'].values()))
            if all(isinstance(name, str) for name in names):
                return names
    raise ValueError(
        f'{index} is no index of shards: {cause}. '
        "Give the model's folder, or its model.safetensors.index.json."
    )


def _folder_of(index: Path) -> Path:
    """In Hugging Face's cache, the shards lie beside the link to the index, not beside its blob."""
    if index.parent.name != 'blobs':
        return index.parent
    links = index.parent.parent.glob('snapshots/**/*.json')
    folders = sorted({link.parent for link in links if link.resolve() == index.resolve()})
    if len(folders) > 1:  # Revisions with other weights often have the same index.
        raise ValueError(
            f'{index} is the index of several snapshots, such as {folders[0]} and {folders[1]}. '
            'Give the folder of one of them.'
        )
    return folders[0] if folders else index.parent
