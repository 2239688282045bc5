"""Noticing that ranks wait for each other in different collectives, and telling why one failed.

A rank that waits cannot answer, so the ranks leave notes in the process group's store.
"""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from padertrainer._types import Untyped

_SECONDS_BETWEEN_LOOKS = 1.0
_LOOKS = 10
_COLLECTIVE = re.compile('all_|barrier|broadcast|gather|reduce|scatter')
_REMEDY = (
    'All ranks must call the same collectives. So do not return before one for an empty batch, '
    'and give each rank at least one batch to evaluate.'
)


class Notes:
    """What this rank tells the others outside any collective."""

    def __init__(self, store: Untyped) -> None:
        self._store, self._rank, self._size = store, dist.get_rank(), dist.get_world_size()
        #: Set once this rank has found a deadlock.
        self.deadlock: str | None = None
        for topic in ('failure', 'waits_in'):
            self._write(topic, '')

    def _write(self, topic: str, text: str) -> None:
        self._store.set(f'padertrainer/{topic}/{self._rank}', text)

    def _read(self, topic: str) -> dict[int, str]:
        texts = self._store.multi_get([f'padertrainer/{topic}/{x}' for x in range(self._size)])
        return {rank: text.decode() for rank, text in enumerate(texts) if text}

    def post_failure(self, text: str) -> None:
        _briefly(lambda: self._write('failure', text))

    def failure(self) -> str:
        """Return a sentence about the first rank that has posted a failure, or ''."""
        found: dict[int, str] = {}
        _briefly(lambda: found.update(self._read('failure')))
        return next((f'Rank {rank} has raised {text}' for rank, text in found.items()), '')

    def watch(
        self, look: Callable[[], tuple[int, bool, int] | None], end: Callable[[], None]
    ) -> None:
        """Call `end` from a thread if this rank waits for one that is in another collective.

        `look` returns the number of our collectives so far, whether this rank is within one, and
        the number of other collectives. It returns None once the group is gone.
        """
        thread = threading.get_ident()

        def watch() -> None:
            before, looks, posted = None, 0, ''
            while (now := look()) is not None:
                before, looks = now, (looks + 1) * (now == before)
                _, is_in_ours, others = now
                name = _collective_of(thread) if looks > 1 and not is_in_ours else ''
                if (note := name and f'{name} {others}') != posted:
                    self._write('waits_in', posted := note)
                if (
                    looks >= _LOOKS
                    and (is_in_ours or note)
                    and (fault := self._fault(note, others))
                ):
                    self.deadlock = f'{fault} {_REMEDY}'
                    self.post_failure(f'RuntimeError: {self.deadlock}')
                    return end()
                time.sleep(_SECONDS_BETWEEN_LOOKS)

        _start(watch)

    def _fault(self, own: str, others: int) -> str:
        """Tell a deadlock from a slow rank. `own` is '' if this rank waits in our collective."""
        notes = self._read('waits_in')
        for peer, note in notes.items():
            name, number = note.split()
            if (note != own and len(notes) == self._size) or (not own and int(number) > others):
                return (
                    f'Rank {peer} waits in a call of {name} from your model or script, which rank '
                    f'{self._rank} has not made.'
                )
        return ''


def _collective_of(thread: int) -> str:
    """Return the name of the collective that `thread` is in, or ''."""
    frame = sys._current_frames().get(thread)  # noqa: SLF001 (documented)
    if frame is None or frame.f_globals is not vars(dist.distributed_c10d):
        return ''
    return frame.f_code.co_name if _COLLECTIVE.match(frame.f_code.co_name) else ''


def _start(function: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(RuntimeError, ValueError):  # the store has gone with its host
            function()

    thread = threading.Thread(target=run, name='padertrainer ranks', daemon=True)
    thread.start()
    return thread


def _briefly(function: Callable[[], None]) -> None:
    """The store's host may be the rank that has died, so do not wait long for an answer."""
    _start(function).join(1)
