"""Telling the settings that a script has chosen from those that it has left at their defaults."""

import inspect

import torch

from padertrainer._types import Checkpoint, Untyped
from padertrainer.data import Loader
from padertrainer.train import optimizer
from padertrainer.train.hooks import BackOffValidationHook
from padertrainer.train.trainer import Trainer

_EACH_EPOCH = "IntervalTrigger(1, 'epoch')"
_DEFAULTS = {'ranks': 1, 'the saving trigger': _EACH_EPOCH, 'the summary trigger': _EACH_EPOCH}


def _defaults(prefix: str, kind: Untyped) -> Checkpoint:
    parameters = inspect.signature(kind).parameters if isinstance(kind, type) else {}
    return {prefix + name: parameter.default for name, parameter in parameters.items()}


def chosen(settings: Checkpoint) -> Checkpoint:
    """The hparams, the model's config and the learning rates always count as chosen."""
    defaults = {**_DEFAULTS, **_defaults('', Trainer), **_defaults('Loader.', Loader)}
    for key, kind in settings.items():
        if key.endswith('.min_delta'):
            uid = key.removesuffix('min_delta')
            defaults.update(_defaults(uid, BackOffValidationHook), **{key: 0, f'{uid}maximize': 0})
        if key.partition('.')[0] == 'optimizer' and isinstance(kind, str):
            ours = _defaults('', getattr(optimizer, kind, optimizer.Adam))
            name = f'{key}.'.removeprefix('optimizer.')
            defaults.update({name + x: ours.get(x) for x in ('gradient_clipping', 'fused')})
            for module in (torch.optim, optimizer):
                defaults.update(_defaults(f'{key}.', getattr(module, kind, None)))
            # torch's AdamW sets this itself.
            defaults[f'{key}.decoupled_weight_decay'] = kind == 'AdamW'
            defaults.pop(f'{key}.lr', None)
    return {
        key: value
        for key, value in settings.items()
        if key.startswith(('hparams.', 'model.'))
        or not (value is None or value == defaults.get(key) or key.endswith('.data'))
    }
