"""Choosing the file that a run goes back to, and keeping its best model when files are lost."""

import warnings
from collections.abc import Sequence

from padertrainer.checkpoint import ranking
from padertrainer.checkpoint.ranking import Ranker
from padertrainer.checkpoint.retention import LATEST, file_name, is_abandoned, iteration_of
from padertrainer.checkpoint.store import Store

Entry = tuple[str, float]


def latest_regular(store: Store) -> str:
    """Return the file for a rollback to 'latest': the one that an uninterrupted run would use."""
    if store.regular in (None, store.latest) or store.target(LATEST) not in (None, store.latest):
        # The latest file is a regular checkpoint, or the user has pointed the link elsewhere.
        return LATEST
    assert store.regular is not None
    if (store.folder / store.regular).is_file():
        return store.regular
    warnings.warn(
        f'The rollback is not exact: an uninterrupted run would go back to {store.regular}, but '
        f'that file has been deleted, so this run goes back to {store.latest}. Raise keep_last to '
        'avoid this.',
        stacklevel=2,
    )
    return LATEST


def intact_target(store: Store, name: str | None, rankers: Sequence[Ranker]) -> str:
    """Return `name`, or the file that takes its place if it is damaged or gone.

    The best file of a ranking is replaced by the next in that ranking. Any other file is replaced
    by the closest earlier one or, if there is none, by the closest later one.

    A link is resolved here, because over NFS another node may still see its previous target.
    """
    if name is not None and store.is_intact(name):
        return store.real_name(name)
    rankings = [ranker.ckpt_ranking for ranker in rankers if ranking.best_of(ranker) == name]
    ranked = [other for entries in rankings for other, _ in entries]
    wanted = iteration_of(store.latest or '' if name == LATEST else name or '')

    def distance(other: str) -> tuple[bool, int]:
        iteration = iteration_of(other) or 0
        if wanted is None:
            return False, -iteration
        return iteration > wanted, abs(iteration - wanted)

    numbered = [other for other in store.candidates() if iteration_of(other) is not None]
    others = [*ranked, *sorted(numbered, key=distance), *filter(is_abandoned, store.candidates())]
    for other in others if name is not None else ():
        if other != name and store.is_intact(other):
            warnings.warn(
                f'{name} in {store.folder} is damaged or gone, so the run goes back to {other}.',
                stacklevel=2,
            )
            return other
    raise FileNotFoundError(
        f'Cannot roll back: {store.folder} holds no {name or "ranked checkpoint"}. Request the '
        'rollback only after that checkpoint is saved, and keep the file with keep_last or '
        'max_checkpoints.'
    )


def rankings_after_rollback(
    store: Store, target: str, iteration: int, loaded: list[list[Entry]], before: list[list[Entry]]
) -> list[list[Entry]]:
    """Return the rankings that were `loaded` from `target`, with only the files that will be left.

    The best file of that time may have been deleted when a better one came. The better one, which
    heads the ranking from `before` the rollback, then stays the best. It gets a name that no save
    will overwrite.
    """
    own, last, result = file_name(iteration), iteration, []
    if is_abandoned(target):
        # The run has since used the names in that file's rankings for other weights. The file of
        # this iteration is one of these, and is about to be overwritten.
        own, last, loaded = target, iteration - 1, before
    in_use = {name for entries in (*loaded, *before) for name, _ in entries}

    def is_later(name: str) -> bool:
        return (iteration_of(name) or -1) > last

    def is_left(name: str) -> bool:
        return name == own or (not is_later(name) and (store.folder / name).is_file())

    for entries, later in zip(loaded, before, strict=True):
        best = entries[0][0] if entries else None
        if best != own and not (best and is_left(best) and store.is_intact(best)):
            entries = entries[1:]
            if heir := next((x for x in later if store.is_intact(x[0])), None):
                name = store.set_aside(heir[0], in_use) if is_later(heir[0]) else heir[0]
                in_use.add(name)
                if heir is later[0] or not entries:
                    entries = [(name, heir[1]), *(x for x in entries if x[0] != name)]
        result.append([entry for entry in entries if is_left(entry[0])])
    return result


def files_after_resume(store: Store, loaded: str, rankers: Sequence[Ranker]) -> set[str]:
    """Return the files that may stay ranked. Leave out damaged files at the top of a ranking."""
    present = {file.name for file in store.folder.iterdir()}
    for ranker in rankers:
        for name, _ in ranker.ckpt_ranking:
            if name == loaded or store.is_intact(name):
                break
            if store.restore_from_copy(name, ranking.link_of(ranker)):
                present.add(name)
                break
            present.discard(name)
            warnings.warn(
                f'The best checkpoint {name} is damaged or gone. The next best takes its place.',
                stacklevel=2,
            )
    return present
