"""The global random generators, with their state as bytes."""

import array
import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from padertrainer._checks import whole

T = TypeVar('T')
#: The global generators that the running threads of the training data draw from.
_in_use_by_threads: set[str] = set()
ON_HOST = ('python', 'numpy', 'torch')
#: The devices in use that are neither the CPU nor CUDA's.
_other_devices: list[torch.device] = []


def seed_everything(seed: int) -> int:
    """Seed Python's, NumPy's and torch's global generators (CUDA too) and return `seed`."""
    seed = whole('seed', seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    return seed


def seed_host(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generator, but no accelerator's."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seeded_state(seed: int) -> dict[str, Any]:
    """Return the state that `seed_host` would give, for `set_state`."""
    generators = random.Random(seed), np.random.RandomState(seed), torch.Generator()
    generators[2].manual_seed(seed)
    return dict(zip(ON_HOST, map(get_generator_state, generators), strict=True))


def get_generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random) or generator is random:
        version, words, gauss = generator.getstate()
        return version, array.array('I', words).tobytes(), gauss
    return generator.get_state(legacy=False)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random) or generator is random:
        version, words, gauss = state
        generator.setstate((version, tuple(array.array('I', memoryview(words).tobytes())), gauss))
    else:
        generator.set_state(state)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def is_generator(value: Any) -> bool:
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


class _OnDevice:
    """The generator of an accelerator, accessed through its backend module, such as torch.mps."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, getattr(torch, device.type)

    def get_state(self, legacy: bool) -> bytes:
        return self._backend.get_rng_state(self._device).numpy().tobytes()

    def set_state(self, state: bytes) -> None:
        values = torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8)
        self._backend.set_rng_state(values, self._device)


@contextlib.contextmanager
def including(device: torch.device) -> Iterator[None]:
    """Within the block, the generator of `device` is among the global ones."""
    if device.type == 'cuda':
        torch.cuda.init()
    backend = getattr(torch, device.type, None)
    is_other = device.type != 'cuda' and hasattr(backend, 'get_rng_state')
    before = list(_other_devices)
    _other_devices.extend([device] * is_other)
    try:
        yield
    finally:
        _other_devices[:] = before


def for_other_device(value: Any, then: str, now: str) -> Any:
    """Return `value` with the devices `then` and `now` swapped in all its generator states."""
    if type(value) in (list, tuple):
        return type(value)(for_other_device(item, then, now) for item in value)
    if type(value) is not dict:
        return value
    names = {then: now, now: then} if value.keys() >= set(ON_HOST) else {}
    return {names.get(key, key): for_other_device(x, then, now) for key, x in value.items()}


def _global_generators() -> dict[str, Any]:
    generators = {'python': random, 'numpy': np.random, 'torch': torch.default_generator}
    generators.update({str(device): _OnDevice(device) for device in _other_devices})
    if torch.cuda.is_initialized():
        for index, generator in enumerate(torch.cuda.default_generators):
            generators[f'cuda:{index}'] = generator
    return generators


def get_state() -> dict[str, Any]:
    return {name: get_generator_state(g) for name, g in _global_generators().items()}


def set_state(state: dict[str, Any]) -> None:
    for name, generator in _global_generators().items():
        if name not in state or name in _in_use_by_threads:
            continue
        # Set a device's generator only if its state differs. Setting a CUDA generator, even to its
        # current state, reseeds the dropout of cuDNN's RNNs.
        if name in ON_HOST or get_generator_state(generator) != state[name]:
            set_generator_state(generator, state[name])


def leave_to_threads(names: Iterable[str]) -> None:
    """Make `set_state` skip the generators in `names`, until the next call of this function.

    Prefetching threads draw from them, and would get the same numbers twice after a restore.
    """
    _in_use_by_threads.clear()
    _in_use_by_threads.update(names)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state


def changed_since(state: dict[str, Any]) -> set[str]:
    """Return the names of the global generators that have drawn since `get_state` gave `state`."""
    now = get_state()
    return {
        name for name in state if name in now and _comparable(now[name]) != _comparable(state[name])
    }


def call_without_trace(function: Callable[[int], T], argument: int) -> T:
    """Call `function` and restore the CPU generators. Faster than `preserved`, for each batch."""
    python, numpy, tensor = (
        random.getstate(),
        np.random.get_state(legacy=False),
        torch.get_rng_state(),
    )
    try:
        return function(argument)
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensor)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restore the global generators when the block ends."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)
