"""Standard output and error that cannot end a run: a closed pipe or a full disk only warns."""

import contextlib
import errno
import os
import sys
import warnings
from collections.abc import Iterator
from typing import IO, Any


class Forgiving:
    """Stands in for a text stream, and drops what cannot be written to it."""

    def __init__(self, stream: IO[str], name: str) -> None:
        # tqdm looks for the attribute `_wrapped` to identify a stream.
        self._wrapped, self._name = stream, name
        self._has_warned = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __eq__(self, other: object) -> bool:
        return self._wrapped is getattr(other, '_wrapped', other)

    def __hash__(self) -> int:
        return id(self._wrapped)

    def write(self, text: str) -> int:
        try:
            return self._wrapped.write(text)
        except (OSError, ValueError) as error:
            # ValueError means that the stream is closed, or cannot encode the text.
            self._give_up(error)
            return len(text)

    def flush(self) -> None:
        try:
            self._wrapped.flush()
        except (OSError, ValueError) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        # The pipe or the terminal is gone for good.
        if getattr(error, 'errno', None) in (errno.EPIPE, errno.EIO):
            self.discard_output()
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f'Output to {self._name} is lost: {error!r}. The run goes on.', stacklevel=3
            )

    def discard_output(self) -> None:
        """Redirect the stream to the null device.

        Otherwise Python's flush at exit would fail too, and change the exit status to 120.
        """
        with (
            contextlib.suppress(OSError, ValueError, AttributeError),
            open(os.devnull, 'w') as sink,
        ):
            os.dup2(sink.fileno(), self._wrapped.fileno())


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """Within the block, a failed write to stdout or stderr warns instead of raising."""
    streams = {name: getattr(sys, name) for name in ('stdout', 'stderr')}
    stand_ins = {
        name: Forgiving(stream, name)
        for name, stream in streams.items()
        if stream is not None and not isinstance(stream, Forgiving)
    }
    for name, stand_in in stand_ins.items():
        setattr(sys, name, stand_in)
    try:
        yield
    finally:
        for name, stand_in in stand_ins.items():
            try:
                streams[name].flush()
            except (OSError, ValueError):
                stand_in.discard_output()
            if getattr(sys, name) is stand_in:
                setattr(sys, name, streams[name])
