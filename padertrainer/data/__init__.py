"""Moving and collating items, and choosing which ones a run sees."""

from typing import Any

from padertrainer.compat import forwarding
from padertrainer.data import batch, utils
from padertrainer.data.batch import Sorter, example_to_device, example_to_numpy
from padertrainer.data.loader import Loader
from padertrainer.data.mixture import mix
from padertrainer.data.subsets import replicate, shard, take
from padertrainer.data.tar_shards import TarShards

__all__ = [
    'Loader',
    'Sorter',
    'TarShards',
    'batch',
    'example_to_device',
    'example_to_numpy',
    'mix',
    'replicate',
    'shard',
    'take',
    'utils',
]


def __getattr__(name: str) -> Any:
    return forwarding.attribute(__name__, name)
