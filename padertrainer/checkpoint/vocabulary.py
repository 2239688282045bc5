"""The weights of a language model's vocabulary, which an adapter's file sometimes has to hold.

Added tokens get random rows in the embeddings and in the head, which no base model has.
"""

import contextlib
import json
import re
from pathlib import Path

import torch

from padertrainer._types import Checkpoint
from padertrainer.checkpoint import slim

#: What the models of transformers call their table of tokens, also under peft's wrappers.
_EMBEDDING = re.compile(
    r'(.*\.)?(embed_tokens|embed_in|word_embeddings|tok_embeddings|wte|shared)'
    r'(\.token_adapter)?(\.base_layer|\.original_module)?\.weight'
)


def needed_keys(state: Checkpoint, adapter_config: Path) -> list[str]:
    """Return the keys of the base model that belong into the adapter's file.

    As in peft, these are the vocabulary's if the adapter wraps one of its layers, or if it has
    another size than in the base model that `adapter_config` names.
    """
    rows = {key: _rows(value) for key, value in state.items()}
    sizes = {rows[key] for key in state if _EMBEDDING.fullmatch(key)}
    keys = [key for key in state if rows[key] in sizes and '.original_module.' not in key]
    # `token_adapter` trains single rows, so that its file can do without the whole table.
    is_wrapped = any('.base_layer.' in key and '.token_adapter.' not in key for key in keys)
    return keys if keys and (is_wrapped or _base_size(adapter_config) not in (None, *sizes)) else []


def _rows(value: object) -> int | None:
    if isinstance(value, slim.Checksum) and (shape := re.search(r'\[(\d+)', value)):
        return int(shape[1])
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else None


def _base_size(adapter_config: Path) -> int | None:
    """Return the base model's number of tokens, if its config is on this disk."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, ImportError):
        adapter = json.loads(adapter_config.read_bytes())
        name = adapter['base_model_name_or_path']
        path = Path(name, 'config.json')
        if not path.is_file():
            from huggingface_hub import try_to_load_from_cache

            cached = try_to_load_from_cache(name, path.name, revision=adapter.get('revision'))
            path = Path(cached) if isinstance(cached, str) else path
        config = json.loads(path.read_bytes())
        return (config.get('text_config') or config)['vocab_size']
    return None
