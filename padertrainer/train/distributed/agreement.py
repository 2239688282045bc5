"""When the ranks must talk between two updates, and when the last exchange has said it all."""

from padertrainer import _ranks
from padertrainer.train.engine.events import Events
from padertrainer.train.engine.requests import Requests
from padertrainer.train.inputs.train_data import TrainData
from padertrainer.train.signals.handlers import Signals
from padertrainer.train.trigger import Clock

_AFTER_THE_EXCHANGE = (
    'on_after_backward', 'on_train_batch_end', 'on_before_optimizer_step', 'on_before_zero_grad',
    'post_optimize',
)  # fmt: skip


class Agreement:
    """With its gradients each rank says whether it has a request or may run out of data.

    If none does, they need no collective until the next update, unless a user's hook may ask for
    something in between. A request that comes unforeseen, such as a signal, waits for that update.
    """

    def __init__(
        self, requests: Requests, feed: TrainData, signals: Signals, clock: Clock, events: Events
    ) -> None:
        self._requests, self._feed, self._signals, self._clock = requests, feed, signals, clock
        self._is_first, self._is_alone = _ranks.rank() == 0, _ranks.world_size() == 1
        alike = set(map(id, events.roles.alike_on_all_ranks))

        def may_ask(event: str) -> bool:
            return any(id(hook) not in alike for hook, _ in events.table[event])

        in_update = any(map(may_ask, _AFTER_THE_EXCHANGE)) or bool(events.roles.rescuers)
        # A hook may be registered on one rank alone.
        self._asks_in_update, self._asks_in_round = _ranks.maxima(in_update, may_ask('pre_step'))
        #: Whether the ranks are silent after this update's fetch. In one process it stays False.
        self.is_quiet = False
        self._collectives: int | None = None  # how many there were when all was last agreed

    def news(self) -> tuple[float, float]:
        """Return this rank's numbers for `hear`, which gets their sums."""
        wants_a_word = self._requests.is_pending or bool(self._signals.received)
        self._clock.hold()
        return wants_a_word or not self._feed.is_sure_of_more(), self._is_first * self._clock.read()

    def hear(self, wanting_a_word: float, seconds: float) -> None:
        self._clock.hold(seconds)
        self.is_quiet = not (wanting_a_word or self._asks_in_update)
        if not wanting_a_word:
            self._feed.note_all_are_sure()

    def after_fetch(self, has_more: bool) -> bool:
        """Return whether all ranks have more data."""
        if self._is_alone:
            return has_more
        if not self.is_quiet:
            has_more = self._requests.agree(has_more)
        is_settled = self.is_quiet or not self._requests.is_pending
        self._collectives = _ranks.collectives() if is_settled else None
        return has_more or self.is_quiet

    def must_follow_round(self) -> bool:
        """A round with a collective has summarised, validated or saved, which calls users' code."""
        if self._is_alone:
            return True
        collectives, self._collectives = self._collectives, None
        return bool(self._asks_in_round) or collectives != _ranks.collectives()
