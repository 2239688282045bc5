"""Which files of a run 'best', 'latest', 'average' and 'average:3' stand for."""

import re
import warnings
from pathlib import Path

from padertrainer import _console
from padertrainer._types import Checkpoint
from padertrainer.checkpoint.retention import file_name, iteration_of
from padertrainer.checkpoint.store import Store


def is_choice(which: object) -> bool:
    return isinstance(which, str) and bool(re.fullmatch('best|latest|average(:.*)?', which))


def choose(folder: Path, which: str | None, argument: str = 'checkpoint=') -> list[Path]:
    """Return the files in the checkpoint `folder`, best first. None is the best or the latest."""
    if which and not Store(folder).candidates():
        raise FileNotFoundError(
            f'{argument}{which!r} finds no checkpoint in {folder}. Check storage_dir, or '
            + ('train first.' if which == 'latest' else 'train with a validation hook first.')
        )
    if which == 'latest':
        return [Store(folder).newest('meta')[0]]
    kind, has_count, digits = (which or 'best').partition(':')
    if has_count and not re.fullmatch('[1-9][0-9]{0,8}', digits):
        raise ValueError(f"{argument}{which!r} is not valid. Give a number, as in 'average:3'.")
    newest, names = _ranking(folder)
    if not names and which is None:
        return [newest]
    if not names and not has_count:
        raise ValueError(
            f'{argument}{which!r} needs a run that has validated, and {folder.parent} has not. '
            "Give 'latest', or 'average:3' for the mean of the newest three files."
        )
    if kind == 'best':
        return [folder / names[0]]
    if not names:
        names = [name for name in Store(folder).by_age()[0] if iteration_of(name) is not None]
        _console.say(f'{folder.parent} has not validated, so its newest files are averaged.')
    names = [name for name in names if name != file_name(0)] or names  # it is untrained
    if has_count and len(names) < int(digits):
        warnings.warn(
            f'{argument}{which!r} finds only {", ".join(names)} to average. To keep more files, '
            'raise max_checkpoints, or keep_last in a run without validation.',
            stacklevel=2,
        )
    return [folder / name for name in names[: int(digits) if has_count else None]]


def _ranking(folder: Path) -> tuple[Path, list[str]]:
    """Return the newest file, and the names of those that the first validation hook ranks."""
    path, newest = Store(folder).newest('meta')
    for state in newest.get('hooks', {}).values():
        if isinstance(state, dict) and state.get('ckpt_ranking'):
            return path, among_the_best(state, path.name)
    # A run that was continued without its validation hook has lost the ranking, but not the link.
    links = [link.name for link in folder.glob('ckpt_best_*.pth') if link.is_file()]
    return path, links if len(links) == 1 else []


def among_the_best(state: Checkpoint, newest: str | None) -> list[str]:
    """Return the names of the best files in a validation hook's saved `state`, best first."""
    names = [Path(name).name for name, _ in state['ckpt_ranking']]
    # The newest file stays in the ranking even if it is not among the best, so cut the ranking at
    # `max_checkpoints`. padertorch's files lack that limit. For them, drop the newest file if it
    # ranks last.
    is_extra = len(names) > 1 and names[-1] == newest
    return names[: state.get('max_checkpoints', -is_extra or None)]
