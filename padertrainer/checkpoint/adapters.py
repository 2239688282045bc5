"""peft's names for an adapter's tensors, which differ between a model and the adapter's file.

In a model, a wrapped layer has its own weights under `base_layer`, and beside these the adapter's,
as in `lora_A.default.weight`. A file has `lora_A.weight`, without the adapter's name.
"""

import re
from collections.abc import Collection

#: What all keys of an adapter's file begin with.
PREFIX = 'base_model.model.'


def _wrapped_layers(keys: Collection[str]) -> set[str]:
    return {key[: x.start()] for key in keys for x in re.finditer(r'\.base_layer(?=\.)', key)}


def names_in(keys: Collection[str]) -> set[str]:
    """Return the names of the adapters that a model with these keys has."""
    layers = _wrapped_layers(keys)
    names: set[str] = set()
    for parts in (key.split('.') for key in keys if layers and '.base_layer.' not in key):
        ends = range(1, len(parts) - 1)
        names.update(parts[end + 1] for end in ends if '.'.join(parts[:end]) in layers)
    return names


def keys_in_file(keys: Collection[str], name: str) -> dict[str, str]:
    """Return for each of the model's keys of the adapter `name` what its file calls it."""
    layers, renamed = _wrapped_layers(keys), {}
    for key in keys:
        # The base model may have a submodule with the adapter's name, such as 'encoder'.
        for found in re.finditer(rf'\.([^.]+)(?=\.{re.escape(name)}(\..+|$))', key):
            layer, holder, rest = key[: found.start()], found[1], found[2]
            if holder == 'modules_to_save':
                renamed[key] = layer + rest
            elif layer in layers or not rest:
                renamed[key] = f'{layer}.{holder}{rest}'
    # DoRA's vectors are modules in a model, but plain tensors in a file.
    return {k: re.sub(r'(?<=lora_magnitude_vector)\.weight$', '', x) for k, x in renamed.items()}
