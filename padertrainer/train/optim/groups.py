"""Parameter groups from shell patterns on the parameters' names."""

import difflib
import inspect
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

import torch

from padertrainer._checks import plain, suggestion
from padertrainer._types import Untyped, UserValue

Entry = dict[str, UserValue]


def checked(groups: UserValue) -> list[Entry] | None:
    """Return the argument `groups` with a list of patterns under each 'params'."""
    groups = plain(groups)
    if groups is None:
        return None
    example = "such as [{'params': 'encoder.*', 'lr': 1e-5}]"
    if not isinstance(groups, (list, tuple)) or not all(isinstance(x, Mapping) for x in groups):
        raise TypeError(f'groups={groups!r} is not valid. Give a list of dicts, {example}.')
    entries = []
    for index, entry in enumerate(groups):
        patterns = entry.get('params')
        patterns = [patterns] if isinstance(patterns, str) else patterns
        if not (isinstance(patterns, (list, tuple)) and set(map(type, patterns)) == {str}):
            raise TypeError(
                f"groups[{index}]['params'] must be a pattern of names or a list of them, "
                f'{example}. To give the parameters themselves, call set_parameters.'
            )
        entries.append({**entry, 'params': list(patterns)})
    return entries


def check_settings(entries: Sequence[Entry], defaults: Mapping[str, UserValue]) -> None:
    for index, entry in enumerate(entries):
        for key, value in entry.items():
            if key != 'params' and key not in defaults:
                raise ValueError(
                    f'groups[{index}] sets {key!r}, which this optimizer does not have. '
                    + suggestion(key, defaults)
                )
            if isinstance(value, str) and isinstance(defaults.get(key), (int, float)):
                raise ValueError(f'groups[{index}][{key!r}]={value!r} is a string. Give a number.')


def check_values(
    entries: Mapping[int, Entry], parameter: torch.Tensor, cls: Untyped, arguments: Entry
) -> None:
    """Build an optimizer with the settings of one group, because torch checks only its arguments.

    `entries` are those that `parameter` matches, and `arguments` are the optimizer's own.
    """

    def refusal(settings: Entry) -> Exception | None:
        try:
            cls([parameter], **{**arguments, **settings})
        except Exception as error:
            return error
        return None

    known = {*arguments, *(inspect.signature(cls).parameters if cls else ())} - {'params'}
    settings = {k: x for entry in entries.values() for k, x in entry.items() if k in known}
    if isinstance(betas := settings.get('betas'), (list, tuple)):  # a group may have (0, 0.99)
        settings['betas'] = tuple(float(x) if type(x) is int else x for x in betas)
    # If it fails without the settings too, a subclass builds its optimizer in another way.
    if settings and (error := refusal(settings)) and not refusal({}):
        given = ' with '.join(f'groups[{index}]={entry}' for index, entry in entries.items())
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f'{given} is not valid: {str(error).rstrip(".")}. Give values that the optimizer '
            'takes as its own arguments.'
        ) from error


def build(
    entries: Sequence[Entry], names: Mapping[torch.Tensor, Collection[str]]
) -> dict[tuple[int, ...], Entry]:
    """Return one torch group for each combination of entries that some parameter matches.

    `names` has all names of each parameter. The parameters that match no entry form the first
    group.
    """
    matches: dict[torch.Tensor, set[int]] = {parameter: set() for parameter in names}
    for index, entry in enumerate(entries):
        for pattern in entry['params']:
            found = [p for p, own in names.items() if any(fnmatchcase(x, pattern) for x in own)]
            if not found:
                raise ValueError(
                    f'groups[{index}]: the pattern {pattern!r} matches no parameter. '
                    f'The nearest names are {_nearest(pattern, names.values())}.'
                )
            for parameter in found:
                matches[parameter].add(index)
    groups: dict[tuple[int, ...], list[torch.Tensor]] = {}
    for parameter, indices in matches.items():
        groups.setdefault(tuple(sorted(indices)), []).append(parameter)
    return {
        key: {**{k: x for index in key for k, x in entries[index].items()}, 'params': groups[key]}
        for key in sorted(groups)
    }


def _nearest(pattern: str, names: Collection[Collection[str]]) -> list[str]:
    def likeness(name: str) -> int:
        matcher = difflib.SequenceMatcher(None, pattern.lower(), name.lower())
        return sum(block.size**2 for block in matcher.get_matching_blocks())

    return sorted((name for own in names for name in own), key=likeness, reverse=True)[:3]
