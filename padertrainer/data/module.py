"""The datasets of an experiment in one object."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from padertrainer import _ranks
from padertrainer._types import Dataset, Example, UserValue

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class DataModule:
    """The datasets for training, validation, testing and prediction, in one object.

    Pass it wherever the trainer takes a dataset. The trainer then calls the method for the dataset
    that it needs, such as `train_dataset`.

    It may also define any `on_...` event of :class:`~padertrainer.train.hooks.Hook`.
    """

    #: With n > 0, `train_dataset` is called again after every n epochs.
    reload_every_n_epochs: int = 0

    def prepare_data(self) -> None:
        """Download or unpack. Called once per machine, before the first `setup`."""

    def setup(self, trainer: Trainer, stage: str) -> None:
        """Called on every rank when `train`, `evaluate`, `test` or `predict` begins."""

    def teardown(self, trainer: Trainer, stage: str) -> None:
        """Called when that stage ends, also after an error."""

    def train_dataset(self) -> Iterable[Example]:
        """Return the batches for `train`."""
        raise self._missing('train')

    def validation_dataset(self) -> Iterable[Example]:
        """Return the batches for a validation hook and `evaluate`."""
        raise self._missing('validation')

    def test_dataset(self) -> Iterable[Example]:
        """Return the batches for `test`."""
        raise self._missing('test')

    def predict_dataset(self) -> Iterable[Example]:
        """Return the batches for `predict`."""
        raise self._missing('predict')

    def state_dict(self) -> UserValue:
        """Called for each checkpoint. Return the state to save, or None if there is none."""
        return None

    def load_state_dict(self, state: UserValue) -> None:
        """Called on resume, after `setup`, with what `state_dict` returned."""

    def _missing(self, stage: str) -> NotImplementedError:
        return NotImplementedError(f'Define {type(self).__name__}.{stage}_dataset().')


def dataset_for(stage: str, data: Dataset) -> Dataset:
    return getattr(data, f'{stage}_dataset')() if isinstance(data, DataModule) else data


def length(dataset: Dataset) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def check_iterable(name: str, data: Dataset) -> None:
    iterable = isinstance(data, (Iterable, DataModule)) or hasattr(data, '__getitem__')
    if not iterable or isinstance(data, (str, bytes, type)):
        raise TypeError(
            f'{name}={data!r} is not a dataset. Give a list, a DataLoader, '
            'a DataModule or anything else that can be iterated again and again.'
        )


def prepare_once(module: DataModule) -> bool:
    """Call `prepare_data` once, in one process per machine. Return False if already done."""
    if vars(module).get('_prepared'):
        return False
    if _ranks.local_rank() == 0:
        module.prepare_data()
    _ranks.barrier()  # The other ranks wait here until the data is prepared.
    vars(module)['_prepared'] = True
    return True
