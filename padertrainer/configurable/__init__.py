"""Objects described by nested dicts.

In a config, `factory` names a callable that is called with the other entries, and
`partial` one that is bound to them. Building a config runs the code that it names.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from padertrainer._checks import plain, suggestion
from padertrainer.configurable import text
from padertrainer.configurable.dogmatic import DogmaticConfig, dataclass_to_config, normalized
from padertrainer.configurable.instantiate import config_to_instance
from padertrainer.configurable.paths import (
    class_to_str,
    import_class,
    recursive_class_to_str,
    resolve_main_python_path,
)

__all__ = [
    'Configurable',
    'class_to_str',
    'config_to_instance',
    'dataclass_to_config',
    'import_class',
    'recursive_class_to_str',
    'resolve_main_python_path',
]

T = TypeVar('T', bound='Configurable')


class Configurable:
    """A class whose arguments, nested ones too, can be filled in, saved and built again."""

    @classmethod
    def finalize_dogmatic_config(cls, config: Any) -> None:
        """Override to set defaults that a signature cannot, such as nested factories.

        `get_config` calls this, possibly more than once. An assignment to `config` sets a default,
        which a value from the user overrides. Reading `config` gives the value that will be used,
        including the defaults of nested factories.
        """

    @classmethod
    def get_config(cls, updates: Any = None) -> dict[str, Any]:
        """Fill `updates` with all defaults and return it.

        `updates` is changed in place, unless it is a Hydra config, which is copied.
        """
        if isinstance(updates, DogmaticConfig):
            raise ValueError(
                'Do not call get_config in finalize_dogmatic_config: '
                "assign {'factory': ...}, and the defaults follow."
            )
        updates = {} if updates is None else plain(updates)
        given = normalized(updates)
        cls._check_factory(given.setdefault('factory', cls))
        config = DogmaticConfig([given], 'config').to_dict()
        updates.clear()
        updates.update(config)
        return updates

    @classmethod
    def from_config(cls: type[T], config: Mapping[str, Any]) -> T:
        """Build the instance, which keeps `config` as an attribute."""
        if not isinstance(config, Mapping) or 'factory' not in config:
            raise ValueError(
                f"config={config!r} has no 'factory'. Pass the result of get_config, "
                'or the part of it that describes this object.'
            )
        # The class was defined in the training script, so the config has no module for it.
        if config['factory'] == cls.__qualname__:
            config = {**config, 'factory': class_to_str(cls)}
        cls._check_factory(import_class(config['factory']))
        return config_to_instance(config)

    @classmethod
    def from_file(
        cls: type[T],
        config_path: str | os.PathLike[str],
        in_config_path: str = '',
        consider_mpi: bool = False,
    ) -> T:
        """Build from a JSON or YAML file, or from its entry at the dotted `in_config_path`.

        Every process reads the file itself, whatever `consider_mpi` says.
        """
        config = text.read(Path(config_path).expanduser())
        for key in filter(None, in_config_path.split('.')):
            keys = list(config) if isinstance(config, Mapping) else []
            if key not in keys:
                raise ValueError(
                    f'in_config_path={in_config_path!r}: {config_path} has no {key!r} there. '
                    + suggestion(key, keys)
                )
            config = config[key]
        return cls.from_config(config)

    @classmethod
    def new(cls: type[T], updates: Any = None) -> T:
        """Build an instance from the defaults and `updates`."""
        return cls.from_config(cls.get_config(updates))

    @classmethod
    def _check_factory(cls, factory: Any) -> None:
        # Compare the classes by name, so that a subclass of padertorch's Model counts as a Model.
        bases = [base.__name__ for base in getattr(factory, '__mro__', ())]
        if 'Configurable' in bases and cls.__name__ not in bases:
            raise TypeError(
                f'The factory {factory.__qualname__} is no {cls.__name__}. Call this method on '
                f'{factory.__qualname__} or on one of its base classes.'
            )
