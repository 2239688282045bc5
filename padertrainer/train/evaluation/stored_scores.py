"""Keeping the scores of `trainer.test` in the run's folder."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from padertrainer import _console, _random, _ranks, _tensors
from padertrainer._types import Checkpoint, PathLike, UserValue
from padertrainer.checkpoint import choosing, encoding, files, parts, slim
from padertrainer.checkpoint.store import Store
from padertrainer.checkpoint.weights import get_weights, plain_key
from padertrainer.data.position.digest import digest
from padertrainer.history import scores as stored
from padertrainer.history.folder import RunFolder
from padertrainer.train.distributed.meta_model import joiner
from padertrainer.train.internals import internals_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: A folder that cannot be read or written must not cost the caller the scores.
_FAULTS = (OSError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError)


def test_and_store(
    trainer: Trainer,
    checkpoint: PathLike | None,
    name: str | None,
    test: Callable[[], dict[str, float]],
) -> dict[str, float]:
    """Called on all ranks. Return the scores of `test`."""
    before = _ranks.on_first(lambda: _candidates(trainer, checkpoint))
    scores = test()
    found = _ranks.on_first(lambda: _candidates(trainer, checkpoint))
    if checkpoint is not None and found != before:
        _console.say(f'The test scores are not stored, as {checkpoint} is another file by now.')
        return scores
    if checkpoint is None and found:
        found = _with_the_models_weights(trainer, found)
        if not found and internals_of(trainer).run is None:
            _console.say(
                'The test scores are not stored, as the model has the weights of neither the best '
                "nor the latest checkpoint. To store the run's scores, pass checkpoint='best'."
            )

    def write() -> None:
        for choice, fingerprints in found.items():
            try:
                test_set = 'test' if name is None else f'test_{name}'
                stored.write(trainer.storage_dir, test_set, choice, fingerprints, scores)
            except OSError as error:
                _console.say(f'The test scores are not stored in {trainer.storage_dir}: {error}')

    _ranks.on_first(write)
    return scores


def _candidates(trainer: Trainer, checkpoint: PathLike | None) -> dict[str, dict[str, str]]:
    """Return by choice the names and fingerprints of the run's files that may have been tested."""
    with contextlib.suppress(*_FAULTS):
        store, run = Store(trainer.checkpoint_dir), trainer.storage_dir
        oldest_first = store.by_age()[0][::-1]
        names = {stored.fingerprint(store.folder / name): name for name in oldest_first}
        if checkpoint is not None and not choosing.is_choice(checkpoint):
            path = Path(checkpoint).expanduser()
            if path.is_dir() and path.samefile(run):
                now = RunFolder(run).choices()
                key = now['best'] or now['latest']
            else:
                key = stored.fingerprint(path)
            return {names[key]: {names[key]: key}} if key and key in names else {}
        now = RunFolder(run).choices()
        kind, _, count = str(checkpoint).partition(':')
        if kind == 'average':
            keys = {str(checkpoint): now[kind][: int(count) if count else None]}
        else:
            keys = {x: [now[x]] for x in ('latest', 'best') if checkpoint in (None, x)}
        return {
            choice: {names[key]: key for key in chosen}
            for choice, chosen in keys.items()
            if chosen and all(key and key in names for key in chosen)
        }
    return {}


def _checksums(weights: Checkpoint) -> dict[str, str]:
    """A sharded tensor counts with this rank's rows."""

    def checksum(value: UserValue) -> str:
        value = _tensors.local(value) if torch.is_tensor(value) else value
        is_dense = torch.is_tensor(value) and value.layout == torch.strided
        return slim.checksum(value) if is_dense and not value.is_quantized else str(digest(value))

    return {plain_key(key): checksum(value) for key, value in weights.items()}


def _with_the_models_weights(
    trainer: Trainer, candidates: dict[str, dict[str, str]]
) -> dict[str, dict[str, str]]:
    """Return the candidate whose weights, as a validation takes them, were tested."""
    model, events = trainer.model, internals_of(trainer).stages.current.events
    with contextlib.ExitStack() as stack:
        stack.enter_context(_random.preserved())
        for _, weights in events.table['evaluation_weights']:
            stack.enter_context(weights(trainer))
        tested = _checksums(get_weights(model))
    own = get_weights(model)
    is_sharded = any(map(_tensors.is_sharded, own.values()))

    def holds_them(path: Path) -> bool:
        with contextlib.suppress(*_FAULTS):
            content = files.peek(path)
            if parts.name_in(content):
                content = joiner(model, without='optimizer')(path, content, 'cpu')
            saved = encoding.decode(content.get('averaged_model', content['model']))
            rows = {k: _tensors.sharded_like(x, own.get(plain_key(k))) for k, x in saved.items()}
            expected = {**({} if is_sharded else slim.left_out(content)), **_checksums(rows)}
            return bool(expected) and expected.items() <= tested.items()
        return False

    for choice, fingerprints in candidates.items():
        path = trainer.checkpoint_dir / min(fingerprints)
        if not _ranks.anyone((is_sharded or _ranks.rank() == 0) and not holds_them(path)):
            return {choice: fingerprints}
    return {}
