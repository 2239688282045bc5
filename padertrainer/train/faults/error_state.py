"""Writing whatever helps to debug a failed step, picklable or not."""

from __future__ import annotations

import contextlib
import copyreg
import pickle
import re
import types
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, NoReturn

import torch

from padertrainer import _ranks, _secrets, _torch
from padertrainer._types import Checkpoint, Untyped, UserValue
from padertrainer.checkpoint.files import write_whole
from padertrainer.train.faults.stopping import is_stop

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def _forgiving_pickle(file: IO[str]) -> Untyped:
    """Return a stand-in for the pickle module that writes a repr where pickling fails."""
    replaced: dict[int, tuple[UserValue, str]] = {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: UserValue) -> Untyped:
            if id(value) not in replaced:
                if isinstance(value, torch.nn.Module) and _can_reduce(value):
                    return _without_secrets(value.__reduce_ex__(2))
                if _can_reduce(value):
                    return NotImplemented  # pickle as usual, which calls this for each part
                try:
                    text = repr(value)
                except Exception:
                    text = object.__repr__(value)
                replaced[id(value)] = (value, text)
                print(f'Cannot pickle {text}, replace it with a str.', file=file)
            return str, (replaced[id(value)][1],)

    return types.SimpleNamespace(__name__='pickle', Pickler=Pickler, dump=pickle.dump)


def _without_secrets(reduced: Untyped) -> Untyped:
    """A module keeps its config, and often its arguments."""
    has_attributes = isinstance(reduced, tuple) and len(reduced) > 2 and type(reduced[2]) is dict
    if not has_attributes:
        return NotImplemented
    public = {key: x for key, x in reduced[2].items() if isinstance(x, str) or key == 'config'}
    return (*reduced[:2], {**reduced[2], **_secrets.masked(public)}, *reduced[3:])


def _can_reduce(value: UserValue) -> bool:
    try:
        if isinstance(value, (type, types.FunctionType)):
            pickle.dumps(value)
        elif type(value) not in copyreg.dispatch_table:
            reduced = value.__reduce_ex__(2)
            if isinstance(reduced, str):
                pickle.dumps(value)
            else:  # check that the function and classes that rebuild it can be pickled
                pickle.dumps([reduced[0], *(x for x in reduced[1] if isinstance(x, type))])
    except Exception:
        return False
    return True


def save(value: UserValue, path: Path, file: IO[str]) -> None:
    """Save `value`. A part that cannot be pickled becomes its repr, and `file` is told so."""
    module = _forgiving_pickle(file)
    write_whole(path, lambda target: torch.save(value, target, pickle_module=module))


def log_folder() -> str:
    return f'log/rank_{_ranks.rank()}' if _ranks.world_size() > 1 else 'log'


def write_error_state(data: Mapping[str, UserValue], folder: Path, file: IO[str]) -> str:
    written = []
    for key, value in data.items():
        name = re.sub(r'[^\w.+-]', '_', str(key))
        try:
            save(value, folder / f'error_state_{name}.pth', file)
            written.append(name)
        except Exception as error:  # must not hide the error that is being reported
            print(f'Cannot save {key}: {error}', file=file)
    return str(folder / f'error_state_{{{",".join(written)}}}.pth')


def dump(trainer: Trainer, **data: object) -> str:
    """Save the model, the trainer's state and `data`; return the lines that say where."""
    state = {'model': trainer.model}
    with contextlib.suppress(Exception):  # a hook's state may be what is broken
        state['state_dict'] = trainer.state_dict()
    options: Checkpoint = {'folder': log_folder()} if _ranks.world_size() > 1 else {}
    pattern = str(trainer.log_error_state({**state, **data}, **options))
    path = re.sub(r'\{[^{}]*\}\.pth$', f'{next(iter(data))}.pth', pattern)
    return f'Saved {pattern}. Load one with\n    torch.load({path!r}, weights_only=False)'


def reraise(trainer: Trainer, error: Exception, known: Mapping[str, object]) -> NoReturn:
    """Save what a failed step had computed, and raise its error again."""
    if not (is_stop(error) or _torch.is_out_of_memory(error)):
        print(dump(trainer, **known))
    if isinstance(error, StopIteration):  # an outer loop would take it for its end, and hide it
        raise RuntimeError(
            'The model raised StopIteration. Look for next() on an exhausted iterator. To end '
            'the run, raise StopTraining instead.'
        ) from error
    if isinstance(error, TypeError) and 'unsupported ScalarType BFloat16' in str(error):
        raise TypeError(
            f"{error}. With precision='bf16' the model's outputs are bfloat16, which NumPy lacks. "
            'Call .float() before .numpy().'
        ) from error
    raise error
