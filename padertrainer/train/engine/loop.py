"""The training loop: updates, and between them the one point at which a run can be resumed."""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING

from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.hooks import Phase
from padertrainer.train.signals.handlers import Interrupted

if TYPE_CHECKING:
    from padertrainer.train.engine.run import Run


def loop(run: Run) -> None:
    trainer, events, feed = run.trainer, run.events, run.feed
    while boundary(run):
        run.phase = Phase.UPDATING
        try:
            if feed.must_seek and not run.seek():
                _count_epoch(run)
                continue
            start = perf_counter()
            if not feed.in_epoch:
                feed.announce_epoch()
                events.on_train_epoch_start()
                feed.begin_epoch()
                run.update.weights.tally.begin_epoch()
            run.update(feed.window(), trainer.iteration)
        except BaseException as error:
            _leave_before_the_update(run, error)
            return
        trainer.iteration += 1
        run.count_update()
        has_more = feed.fetch(mark=run.may_save())  # only a fetch shows that the epoch is over
        run.report_update(perf_counter() - start)
        if not run.agreement.after_fetch(has_more):
            run.update.weights.tally.check_epoch(trainer.epoch)
            feed.end_epoch()
            _count_epoch(run)


def _count_epoch(run: Run) -> None:
    run.events.on_train_epoch_end()
    run.trainer.epoch += 1


def boundary(run: Run) -> bool:
    """The one resumable point. Return whether to go on."""
    run.phase = Phase.BOUNDARY
    if run.requests.rollback:
        run.keeper.roll_back_if_agreed()
    try:
        run.round.call_hooks()
    except Interrupted:
        run.requests.save = True
        run.poll_signal()
    return _serve_requests(run)


def _serve_requests(run: Run) -> bool:
    asked, keeper = run.requests, run.keeper
    if not run.agreement.must_follow_round():
        run.round.end()
        return True
    # Mid-epoch, a save needs the random state from before the last fetch. Wait one update for it.
    if keeper.is_saved or asked.stop or not run.feed.in_epoch:
        run.poll_signal()
    asked.agree()
    leaving = asked.stop or bool(asked.signal)
    if asked.stop and not asked.signal:
        run.final_validation.run()
    elif not leaving and run.final_validation.is_in_effect:
        run.final_validation.take_back()
    if leaving or asked.save or asked.rollback:
        keeper.serve(final=leaving)
    run.round.end()
    return not leaving


def _leave_before_the_update(run: Run, error: BaseException) -> None:
    """End the run at the boundary that it has just left, or raise `error` again.

    A signal has cut a replay short, or the model or the data has raised StopTraining before one
    example was complete. Other ranks would be waiting within the update, so there it is an error.
    """
    if isinstance(error, Interrupted):
        run.poll_signal()
    elif is_stop(error) and run.trainer.world_size == 1:
        run.requests.stop = True
    else:
        raise error
    run.phase = Phase.BOUNDARY
    _serve_requests(run)
