"""Finding where in a file the weights of a module are, from the names and shapes of both."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from padertrainer._types import Checkpoint, UserValue
from padertrainer.checkpoint.weights import plain_key


class Match(NamedTuple):
    #: The dotted path in the file: an entry, a prefix of keys, or both.
    in_file: str
    #: The name of the submodule that the weights belong to, or '' for the whole module.
    submodule: str


def shapes_differ(own: UserValue, saved: UserValue) -> bool:
    are_tensors = isinstance(own, Tensor) and isinstance(saved, Tensor)
    return are_tensors and not is_lazy(own) and own.shape != saved.shape


def _splits(key: str) -> Iterator[tuple[str, str]]:
    parts = plain_key(key).split('.')
    for end in range(len(parts)):
        yield '.'.join(parts[:end]), '.'.join(parts[end:])


def _state_dicts(
    content: Mapping[str, UserValue], path: str = ''
) -> Iterator[tuple[str, Checkpoint]]:
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    yield path, {key: value for key, value in named.items() if not isinstance(value, Mapping)}
    for key, value in named.items():
        if isinstance(value, Mapping) and path.count('.') < 1:
            yield from _state_dicts(value, f'{path}.{key}'.lstrip('.'))


def best_matches(content: Checkpoint, own: Checkpoint) -> list[Match]:
    """Return the ways to read `content` that fit most of `own`, a module's weights.

    A prefix is dropped or added only if that fits more than half of the keys of one side.
    """
    by_suffix = collections.defaultdict(list)
    for key, value in own.items():
        for submodule, suffix in _splits(key):
            by_suffix[suffix].append((submodule, value))
    scores = {}
    for entry, state in _state_dicts(content):
        sizes = collections.Counter(prefix for key in state for prefix, _ in _splits(key))
        counts: collections.Counter[tuple[str, str]] = collections.Counter()
        for key, saved in state.items():
            for prefix, suffix in _splits(key):
                # Trying each prefix with each submodule would take quadratic time.
                whole = [('', own[suffix])] if suffix in own else []
                places = by_suffix[suffix] if 2 * sizes[prefix] > len(state) else whole
                counts.update((prefix, x) for x, value in places if not shapes_differ(value, saved))
        for (prefix, submodule), count in counts.items():
            if 2 * count > min(len(state), len(own)) or not (prefix or submodule):
                scores[Match(f'{entry}.{prefix}'.strip('.'), submodule)] = count
    most = max(scores.values(), default=0)
    best = [match for match, score in scores.items() if score == most]
    return list(dict.fromkeys(map(_shortest, best)))


def _shortest(match: Match) -> Match:
    """Reading 'a.b' into the submodule 'b' is the same as reading 'a' into the whole module."""
    in_file, submodule = (name.split('.') for name in match)
    while in_file and submodule and in_file[-1] == submodule[-1]:
        in_file.pop(), submodule.pop()
    return Match('.'.join(in_file), '.'.join(submodule))
