"""Bringing what the updates log to the summaries: a GPU's values, and the run's totals."""

import torch

from padertrainer import _console, _ranks
from padertrainer.summary import accumulate
from padertrainer.summary.readback import AsyncReadback, Readback
from padertrainer.train.compute import devices
from padertrainer.train.core.events import Events
from padertrainer.train.core.requests import Rollback
from padertrainer.train.core.run import Run


def choose_readback(device: torch.device, events: Events) -> Readback:
    """Read a GPU's values asynchronously, unless a hook's `post_step` needs them as floats."""
    if not devices.reads_asynchronously(device):
        return Readback()
    if hooks := events.needing_floats('post_step'):
        _console.say(
            f'{", ".join(type(hook).__name__ for hook in hooks)} makes the host wait for '
            'the device in every update, because its post_step gets the losses as floats. If '
            'tensors will do, add the hook to roles.accept_tensors in its register_roles.'
        )
        return Readback()
    return AsyncReadback()


def log_totals(run: Run) -> None:
    """The totals are sums over the ranks already, so only rank 0 gives them to the summaries."""
    for name, total in run.progress.totals.items():
        for collector in run.events.roles.summaries:
            accumulate.set_total(collector.summary, name, None if _ranks.rank() else total)


def collect_after_updates(run: Run) -> None:
    readback, totals = run.stage.readback, run.progress.totals

    def poll() -> None:
        # With a rollback pending, do not read values from the GPU. A NaN among them belongs to
        # weights that are about to be discarded.
        if readback.is_async and Rollback not in run.requests.pending:
            readback.poll()
        if totals:
            log_totals(run)

    run.polls.append(poll)
