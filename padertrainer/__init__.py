"""A PyTorch trainer that resumes exactly and runs padertorch's scripts."""

import sys
from typing import Any

from padertrainer import base, configurable, data, io, summary, train, utils
from padertrainer._random import seed_everything
from padertrainer.base import Model, Module, torch_dataclass
from padertrainer.compat import forwarding
from padertrainer.configurable import Configurable
from padertrainer.data.module import DataModule
from padertrainer.train import optimizer, trainer
from padertrainer.train.signals.handlers import TrainingInterrupted
from padertrainer.train.trainer import Trainer

__version__ = '0.2.0'
__all__ = [
    'Configurable',
    'DataModule',
    'Model',
    'Module',
    'Trainer',
    'TrainingInterrupted',
    'base',
    'configurable',
    'data',
    'io',
    'optimizer',
    'seed_everything',
    'summary',
    'torch_dataclass',
    'train',
    'trainer',
    'utils',
]


# So that `from padertrainer.optimizer import Adam` works too.
sys.modules[f'{__name__}.optimizer'] = optimizer
sys.modules[f'{__name__}.trainer'] = trainer
forwarding.install()


def __getattr__(name: str) -> Any:
    return forwarding.attribute(__name__, name)
