"""The names in a checkpoint folder, and which files stay."""

import enum
import re
from collections.abc import Collection

LATEST = 'ckpt_latest.pth'
_NUMBERED = re.compile(r'ckpt_(0|[1-9][0-9]*)\.pth')
_ABANDONED = re.compile(r'ckpt_[0-9]+_abandoned(_[0-9]+)?\.pth')


class Cause(enum.Enum):
    """Why a checkpoint is saved.

    Only REGULAR checkpoints may influence a resumed run, for example as the target of a rollback,
    because an uninterrupted run would not have the others.
    """

    REGULAR = 'regular'
    STOP = 'stop'
    #: A signal or `padertrainer ask`.
    SIGNAL = 'signal'
    #: Too much time has passed since the last save. The next save deletes this file.
    TIMER = 'timer'


#: Who keeps which files. A keeper is a hook's uid, or one of the two below.
Keepers = dict[str, list[str]]
#: What a user has asked for, and what a hook had kept when it was taken out of the script.
FOR_GOOD = 'for good'
#: What a hook has asked for, and the files of a run that kept all. Only `keep_last` rotates them.
UNLESS_ROTATED = 'unless rotated'


def is_abandoned(name: str) -> bool:
    """Return whether `name` is a best checkpoint that was kept after a rollback to before it."""
    return bool(_ABANDONED.fullmatch(name))


def file_name(iteration: int) -> str:
    return f'ckpt_{iteration}.pth'


def iteration_of(name: str) -> int | None:
    """Return n for 'ckpt_<n>.pth', and None for any other name."""
    match = _NUMBERED.fullmatch(name)
    return int(match[1]) if match else None


def best_link(metric: str, name: str | None = None) -> str:
    label = metric if name is None else f'{name}_{metric}'
    harmless = re.sub(r'[^\w.+=@-]', '_', label).encode()[:200].decode(errors='ignore')
    return f'ckpt_best_{harmless}.pth'


def obsolete(
    iterations: Collection[int],
    current: int,
    wanted: Collection[str],
    keep_last: int | None,
    rolled_back: bool,
) -> list[str]:
    """Return the files to delete once the checkpoint of iteration `current` is safe.

    The `wanted` files and the `keep_last` newest stay (None: all). Files of iterations after
    `current` are deleted only after a rollback.
    """
    doomed = [i for i in iterations if i > current] if rolled_back else []
    if keep_last is not None:
        earlier = sorted((i for i in iterations if i < current), reverse=True)
        doomed += earlier[max(keep_last - 1, 0) :]
    return [file_name(i) for i in sorted(doomed) if file_name(i) not in wanted]


def keepers(before: Keepers, present: Keepers, last: float) -> Keepers:
    """Return what the `present` keepers want, and what absent ones kept `before`.

    Files of iterations after `last` belong to updates that a rollback has abandoned.
    """
    result = {keeper: list(names) for keeper, names in present.items()}
    for keeper in before.keys() - present.keys():
        heir = result.setdefault(keeper if keeper == UNLESS_ROTATED else FOR_GOOD, [])
        heir += [name for name in before[keeper] if (iteration_of(name) or 0) <= last]
    return {keeper: sorted(set(names)) for keeper, names in result.items() if names}
