"""The index of a model whose weights are split into shards, as Hugging Face writes it."""

import contextlib
import json
from pathlib import Path

#: An index has a line for each tensor, and very few lists and objects. Other JSON files can take
#: gigabytes of memory to parse.
_MOST_BYTES, _MOST_CONTAINERS = 50_000_000, 500


def shards_of(index: Path) -> list[Path]:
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
