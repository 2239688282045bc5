"""The base classes of layers and models."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from padertrainer import _secrets
from padertrainer._checks import flag
from padertrainer._types import PathLike
from padertrainer.checkpoint import encoding, slim, weight_files
from padertrainer.checkpoint.loading import as_evaluated, load_into
from padertrainer.checkpoint.weights import set_weights
from padertrainer.configurable import Configurable
from padertrainer.configurable.dogmatic import merged
from padertrainer.configurable.instantiate import refuse_foreign_code
from padertrainer.data.batch import example_to_device
from padertrainer.summary.accumulate import take_means

__all__ = ['Model', 'Module', 'torch_dataclass']

T = TypeVar('T', bound='Module')


class _Default(str):
    """Tells an argument that was left out from the same string."""


_EVALUATED = _Default('model')


class Module(torch.nn.Module, Configurable, abc.ABC):
    """A torch module that can be built from a config and loaded from a run."""

    @classmethod
    def from_storage_dir(
        cls: type[T],
        storage_dir: PathLike,
        config_name: str = 'config.json',
        checkpoint_name: str = 'ckpt_best_loss.pth',
        in_config_path: str = 'trainer.model',
        in_checkpoint_path: str = _EVALUATED,
        consider_mpi: bool = False,
        weights_only: bool = True,
    ) -> T:
        """Build the module from a run's config and load one of its checkpoints."""
        folder = Path(storage_dir)
        return cls.from_config_and_checkpoint(
            folder / config_name,
            folder / 'checkpoints' / checkpoint_name,
            in_config_path,
            in_checkpoint_path,
            **_if_given(weights_only),
        )

    @classmethod
    def from_config_and_checkpoint(
        cls: type[T],
        config_path: PathLike,
        checkpoint_path: PathLike,
        in_config_path: str = 'trainer.model',
        in_checkpoint_path: str = _EVALUATED,
        map_location: Any = 'cpu',
        consider_mpi: bool = False,
        weights_only: bool = True,
    ) -> T:
        """Build the module from a config file and load the weights of a checkpoint."""
        module = cls.from_file(config_path, in_config_path)
        # The config may name a padertorch module. Use our `load_checkpoint` for it, because
        # padertorch's cannot open all checkpoint files.
        load = (
            type(module).load_checkpoint if isinstance(module, Module) else Module.load_checkpoint
        )
        load(module, checkpoint_path, in_checkpoint_path, map_location, **_if_given(weights_only))
        return module

    def load_checkpoint(
        self: T,
        checkpoint_path: PathLike,
        in_checkpoint_path: str = _EVALUATED,
        map_location: Any = 'cpu',
        consider_mpi: bool = False,
        weights_only: bool = True,
        *,
        strict: bool = True,
        ignore: Iterable[str] = (),
    ) -> T:
        """Load weights from a checkpoint, a state dict, safetensors or a Hugging Face folder.

        `in_checkpoint_path` is the dotted path of the weights in the file, such as 'model.encoder'.
        If it is left out, a run that has averaged its weights gives the average, which has earned
        its scores. A file that is no checkpoint of a run is read in the one way that fits
        this module. If there are several ways, or none, an error says what to give.

        `ignore` lists submodules, keys or glob patterns whose weights stay unchanged. With
        `strict=False`, keys are also skipped if the module or the checkpoint lacks them, or if
        their shapes differ. All skipped keys are printed.

        `weights_only=False` lets the file run code, so pass it only for a file that you trust.
        """
        path, in_file = weight_files.file_at(checkpoint_path), in_checkpoint_path or ''
        weights_only = weights_only is None or flag('weights_only', weights_only)
        content = _read(path, map_location, weights_only)
        content = as_evaluated(content) if in_file is _EVALUATED else content
        load_into(self, content, path, in_file, strict, ignore)
        return self


def _if_given(weights_only: bool) -> dict[str, Any]:
    """A subclass may override a method without this argument."""
    return {} if weights_only is True else {'weights_only': weights_only}


def _read(path: Path, map_location: Any, weights_only: bool = True) -> Any:
    checkpoint = weight_files.read(path, map_location, weights_only)
    if 'format_version' in checkpoint:
        # Drop the training state, because decoding it may need classes that only the training
        # script imports.
        for key in ('run', 'optimizer'):
            checkpoint.pop(key, None)
    return checkpoint


class Model(Module):
    """A module that a Trainer can train: `forward` computes the output, and `review` the loss.

    A model may define any `on_...` event of :class:`~padertrainer.train.hooks.Hook`. If it defines
    `manual_step(trainer, example) -> review`, it does its own optimisation. If it defines
    `split_example(example) -> list`, and the trainer has `accumulation='mean'`, a batch that
    runs out of memory is split and trained on in parts.
    """

    #: True for the first batch of each summary interval and of each validation.
    #: Compute images and audio only then.
    create_snapshot: bool = False

    def review(self, inputs: Any, outputs: Any) -> Mapping[str, Any] | None:
        """Called after each `forward`; return `loss` or `losses`, and what to log.

        The other keys are `scalars`, `histograms`, `images`, `audios`, `texts`, `figures`,
        `buffers`, `snapshots`, `progress` (each a dict) and `weight` (a number). None, or the
        weight 0, leaves the batch out of the gradient and the summary.
        """
        raise NotImplementedError(f'Define {type(self).__name__}.review(inputs, outputs).')

    def modify_summary(self, summary: Any) -> Any:
        """Called before a summary is written; this base method takes the scalars' means.

        An override must turn `buffers` and `snapshots` into other entries, and leave both empty.
        """
        return take_means(summary, weighted=True)

    def example_to_device(self, example: Any, device: Any = None, memo: Any = None) -> Any:
        """Called before each `forward`; see :func:`padertrainer.data.example_to_device`."""
        return example_to_device(example, device, memo)

    def configure_hooks(self) -> Any:
        """Return hooks to register. Called once, before a trainer first needs its hooks."""
        return []

    @classmethod
    def from_checkpoint(
        cls: type[T], path: PathLike, updates: Any = None, *, trusted: bool = False
    ) -> T:
        """Build the model from the config in a checkpoint, with `updates`, and load its weights.

        Unless `trusted`, the stored config may name only Modules, Configurables and
        dataclasses. The model's `on_load_checkpoint` is called with None for the trainer.
        """
        checkpoint = _read(weight_files.file_at(path), 'cpu')
        config = _secrets.without_masks(encoding.decode(checkpoint.get('config')))
        if config is None:
            raise ValueError(
                f'{path} holds no config, as its model was not built from one. '
                'Build the model and call its load_checkpoint.'
            )
        # The class was defined in the training script, so the config has no module for it.
        if config['factory'] == cls.__qualname__:
            config['factory'] = cls
        if not trusted:
            refuse_foreign_code(config)
        model = cls.from_config(cls.get_config(merged(config, updates or {})))
        checkpoint = slim.filled(checkpoint, model, {})
        if hasattr(model, 'on_load_checkpoint'):
            checkpoint = encoding.decode(checkpoint)
            model.on_load_checkpoint(None, checkpoint)  # type: ignore[operator]
        set_weights(model, encoding.decode(as_evaluated(checkpoint)['model']))
        return model


def torch_dataclass(cls: Any) -> Any:
    """Like `dataclasses.dataclass`, but a torch module stays hashable and is initialised first."""
    if not issubclass(cls, torch.nn.Module):
        return dataclasses.dataclass(cls)
    assign_fields = dataclasses.dataclass(eq=False, repr=False)(cls).__init__

    @functools.wraps(assign_fields)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        torch.nn.Module.__init__(self)
        assign_fields(self, *args, **kwargs)

    cls.__init__ = initialise
    return cls
