"""How the ranks share their requests, and when they can do without."""

from padertrainer import _ranks
from padertrainer.train import hooks
from padertrainer.train.core.run import Run
from padertrainer.train.distributed.uneven_data import RankData

_EVENTS_AFTER_THE_REDUCTION = (
    'on_after_backward', 'on_train_batch_end', 'on_before_optimizer_step', 'on_before_zero_grad',
    'post_optimize',
)  # fmt: skip
#: These request something only where the ranks communicate anyway. A subclass may do anything.
_BUILT_IN_HOOKS = [getattr(hooks, name) for name in hooks.__all__]


class Agreement:
    """With its gradients, each rank says whether it has a request or may run out of data.

    If none does, the ranks need no collective until the next update, unless a user's hook could
    request something in between. A request that nobody foresaw, such as a signal, then waits for
    that update.
    """

    def __init__(self, run: Run) -> None:
        assert isinstance(run.data, RankData)
        self._requests, self._data, self._signals = run.requests, run.data, run.signals
        self._clock, self._is_first = run.progress.clock, _ranks.rank() == 0
        run.requests.need_agreement()
        table, roles = run.events.table, run.events.roles
        alike = set(map(id, roles.alike_on_all_ranks))

        def may_request(event: str) -> bool:
            return any(
                type(x) not in _BUILT_IN_HOOKS and id(x) not in alike for x, _ in table[event]
            )

        in_update = any(map(may_request, _EVENTS_AFTER_THE_REDUCTION)) or bool(roles.rescuers)
        # A hook may be registered on one rank alone.
        self._in_update, self._in_pre_step = _ranks.maxima(in_update, may_request('pre_step'))
        #: The number of collectives so far, when it was last known that nobody has a request.
        self._collectives: int | None = None

    def agree(self, has_more: bool = True, loads: bool = False) -> bool:
        """Share the requests and rank 0's time, and return whether all ranks have more data.

        All ranks must call it at the same place.
        """
        own = list(self._requests.pending.values())
        ended, loading, not_loading, any_requests, seconds = _ranks.maxima(
            not has_more, loads, not loads, bool(own), self._is_first * self._clock.read()
        )
        if loading and not_loading:
            raise RuntimeError(
                'load_checkpoint was called on some ranks only. It loads at once here, so all '
                'ranks must call it. To go back from one rank, call trainer.roll_back().'
            )
        self._clock.hold(seconds)
        if any_requests:
            self._requests.accept([x for requests in _ranks.gather(own) for x in requests])
        return not ended

    def pack(self, wants_to_sync: bool) -> tuple[float, float]:
        """Return the numbers that this rank sends with its gradients. `unpack` gets their sums."""
        has_request = bool(self._requests.pending or self._signals.received)
        wants_to_sync = wants_to_sync or not self._data.is_sure_of_more()
        self._clock.hold()
        # The sums of the two flags can be told apart.
        flags = wants_to_sync + has_request * (_ranks.world_size() + 1)
        return flags, self._is_first * self._clock.read()

    def unpack(self, flags: float, seconds: float) -> tuple[bool, bool]:
        """Return whether no collective is needed before the next update, and if any rank asks."""
        self._clock.hold(seconds)
        if not flags:
            self._data.note_all_are_sure()
        return not (flags or self._in_update), flags > _ranks.world_size()

    def all_have_more(self, has_more: bool, can_skip_sync: bool) -> bool:
        has_more = can_skip_sync or self.agree(has_more)
        is_settled = can_skip_sync or not self._requests.pending
        self._collectives = _ranks.collectives() if is_settled else None
        return has_more

    def must_agree_after_pre_step(self) -> bool:
        """Return whether the ranks must compare their requests after `pre_step`.

        They must if a user's hook has a `pre_step`. They also must if a summary, a validation or a
        save ran, which shows in the number of collectives, because the user's code there may have
        asked to stop or save on one rank.
        """
        collectives, self._collectives = self._collectives, None
        return bool(self._in_pre_step) or collectives != _ranks.collectives()
