"""Checking what a file holds before it is used, as users may edit checkpoints.

The manual lists the entries that users may rely on. These are the others:

- 'training': the trainable parameters, the parameters of each group, and the totals of the counts.
- 'hooks_by_rank': for each rank, the hook states that differ from those of rank 0.
- 'outside_parameters': the parameters that the optimizer has outside the model.
- 'training_weights': for an optimizer with a train and an eval mode, the weights of its train mode.
- 'loss_scale': the state of fp16's loss scaling.
- 'on_device': the paths of the tensors that were on an accelerator; see `placement`.
- 'frozen': what stands for the parameters that `save_frozen=False` leaves out; see `slim`.
- 'parts': the folder and the checksums of a sharded checkpoint; see `parts`.
- 'store': the serial number, why the file was saved, who keeps which files, and the links and
  deletions that follow this save; see `Store.plan`.

`train.saving.checkpoints` lists the parts of the entry 'run'. The comment of the zip archive
repeats the serial number, so that a resume need not load every file.
"""

import numbers
from typing import Any

from padertrainer.checkpoint.migrations import required_in_run

_DEEPEST = 100
_MOST_REPEATED_VALUES = 200_000
_NUMBER = numbers.Integral
_OPTIMIZER = {'state': dict, 'param_groups': [{'params': list}]}
_CURSOR = {'passes': _NUMBER}
#: The expected structure of a checkpoint. A dict names its entries, which are optional if they end
#: in '?'. A list gives the structure of each element.
_RUN = {
    'iteration': _NUMBER,
    'ranks': [{'random': dict, 'feed': {'cursor': _CURSOR}, 'validation': dict}],
    'triggers': dict,
    'pre_step?': {'hooks_to_come': _NUMBER, 'called': list},
}
_CHECKPOINT = {
    'model': dict,
    'optimizer': dict,
    'iteration': _NUMBER,
    'epoch': _NUMBER,
    'hooks?': dict,
    'run?': _RUN,
    'frozen?': {'checksums': dict, 'bases': dict},
    'provenance?': {'command': [str], 'git': dict, 'versions': dict, 'settings': dict},
    'on_device?': [str],
    'hooks_by_rank?': [{'hooks': dict}],
    'store?': {'serial?': _NUMBER, 'links?': dict, 'delete?': [str], 'by_signal?': [str]},
}


def check_size(content: Any, name: object) -> None:
    """Raise if containers are nested or repeated so much that walking them would not end."""
    sizes: dict[int, int] = {}
    stored = 0

    def size(value: Any, depth: int) -> int:
        nonlocal stored
        if not isinstance(value, (dict, list, tuple, set)):
            return 1
        if depth > _DEEPEST:
            raise ValueError(f'{name} is nested deeper than {_DEEPEST} levels, or contains itself.')
        if id(value) not in sizes:
            stored += len(value)
            items = [*value, *value.values()] if isinstance(value, dict) else value
            sizes[id(value)] = 1 + sum([size(item, depth + 1) for item in items])
        return sizes[id(value)]

    if size(content, 0) > 20 * stored + _MOST_REPEATED_VALUES:
        raise ValueError(f'{name} repeats its containers too often to be a checkpoint.')


def _fault(value: Any, form: Any, path: str) -> str | None:
    kind = dict if type(form) is dict else (list, tuple) if type(form) is list else form
    if not isinstance(value, kind):
        wanted = 'whole number' if kind is _NUMBER else getattr(kind, '__name__', 'list')
        return f'the entry {path} is a {type(value).__name__}, not a {wanted}'
    if type(form) is list:
        faults = (_fault(item, form[0], f'{path}[{index}]') for index, item in enumerate(value))
        return next(filter(None, faults), None)
    for name, inner in form.items() if type(form) is dict else ():
        key = name.rstrip('?')
        if key not in value:
            if key == name:
                return f'the entry {path}[{key!r}] is missing'
        elif fault := _fault(value[key], inner, f'{path}[{key!r}]'):
            return fault
    return None


def check_entries(checkpoint: Any, name: object) -> None:
    """Raise unless the still encoded `checkpoint` has what a resume and `status` rely on."""
    fault = _fault(checkpoint, _CHECKPOINT, '') if isinstance(checkpoint, dict) else 'it is no dict'
    if fault is None:
        forms: dict[str, Any] = {'optimizer': _OPTIMIZER, 'run?': required_in_run(checkpoint)}
        if checkpoint['optimizer'].keys().isdisjoint(_OPTIMIZER):
            forms['optimizer'] = dict.fromkeys(checkpoint['optimizer'], _OPTIMIZER)
        forms['hooks?'] = {
            uid: {'ckpt_ranking': [(tuple, list)], 'n_degradations': _NUMBER}
            for uid in checkpoint.get('hooks', ())
            if str(uid).startswith(('ValidationHook', 'BackOffValidationHook'))
            and 'last_validation' in (checkpoint['hooks'][uid] or ())
        }
        fault = _fault(checkpoint, forms, '')
    if fault:
        raise ValueError(f'{name} is no checkpoint of a run: {fault}.')
