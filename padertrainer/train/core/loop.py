"""The training loop: updates, and between them the only point from which a run can be resumed."""

from time import perf_counter

from padertrainer.train.core.requests import Rollback, Save, Stop
from padertrainer.train.core.run import Run
from padertrainer.train.hooks.services import Phase
from padertrainer.train.signals.handlers import Interrupted


def loop(run: Run) -> None:
    while between_updates(run):
        run.phase = Phase.UPDATING
        try:
            advance(run)
        except Interrupted:  # a stop or a signal came before anything was trained
            run.poll_signal()
            run.phase = Phase.BOUNDARY
            serve_requests(run)
            return


def advance(run: Run) -> None:
    """Make one update, and begin or end an epoch where the data says so."""
    data = run.data
    if data.must_seek and not run.seek():  # the resumed epoch has no batch left
        run.count_epoch()
        return
    start = perf_counter()
    if not data.in_epoch:
        run.begin_epoch()
    run.update.run(data.next_batches())
    run.count_update()
    has_more = data.fetch(run.may_save())  # only a fetch shows that the epoch is over
    run.trainer.train_timer.timings['time_per_iteration'].append(perf_counter() - start)
    for poll in run.polls:
        poll()
    if not run.strategy.all_have_more(has_more):
        run.end_epoch()


def between_updates(run: Run) -> bool:
    """Call the hooks' `pre_step`, serve what has been requested, and return whether to go on."""
    run.phase = Phase.BOUNDARY
    if run.requests.pending:
        run.requests.serve_agreed(Rollback)  # no hook may see ruined weights
    try:
        run.pre_step.call_hooks()
    except Interrupted:  # a stop or a signal has ended a validation, which a resume repeats
        run.requests.add(Save(is_extra=True))
        run.poll_signal()
    goes_on = not run.strategy.must_agree() or serve_requests(run)
    run.pre_step.end()
    return goes_on


def serve_requests(run: Run) -> bool:
    # Within an epoch, a save needs the random state from before the last fetch. That state was
    # not kept if the signal came after the fetch, so such a signal waits for one more update.
    if run.signals.received and (
        run.state.is_saved or Stop in run.requests.pending or not run.data.in_epoch
    ):
        run.poll_signal()
    run.strategy.agree()
    return run.serve()
