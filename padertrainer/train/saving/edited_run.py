"""Telling of a script's changes, and ranking anew where scores no longer compare."""

from __future__ import annotations

from typing import TYPE_CHECKING

from padertrainer.checkpoint.ranking import best_of
from padertrainer.checkpoint.retention import best_link
from padertrainer.data.fingerprint import differ
from padertrainer.train.hooks import LRSchedulerHook, RollbackHook, ValidationHook, kinds
from padertrainer.train.listeners import by_uid
from padertrainer.train.saving.edits import Changes, announce, compare
from padertrainer.train.saving.trainer_state import Reason

if TYPE_CHECKING:
    from padertrainer.train.run import Run


class EditedRun:
    """The part of `edits` that needs the run's data and its folder."""

    def __init__(self, run: Run) -> None:
        self._run, self._state = run, run.state
        self._reported: Changes = {}
        self._has_loaded = False

    def take_effect(self, has_loaded: bool) -> None:
        """Called once before the loop, when all is loaded."""
        run, state = self._run, self._state
        state.script.validation_data = run.validations.fingerprints()
        if not has_loaded:
            return
        changes = {**state.changes, **self.rank_anew()}
        if state.reason is Reason.RESUME:
            self._has_loaded, now = True, set(by_uid(state.hooks()))
            before = set((state.resume_state or {}).get('triggers', now))
            if before != now:
                changes['hooks'] = (sorted(before - now), sorted(now - before))
            self._report(changes)
            self.compare_loaders()

    def _report(self, changes: Changes) -> None:
        new = {key: pair for key, pair in changes.items() if key not in self._reported}
        self._reported.update(new)
        if new:
            announce(new)
            self._run.recorder.add_event('change', changes=new)

    def compare_loaders(self) -> bool:
        """Return whether the script has changed its Loader. A data module builds that late."""
        changes = compare(self._state.saved_settings, self._run.data.settings)
        changes = {key: pair for key, pair in changes.items() if 'Loader.' in key}
        if self._has_loaded:
            self._report(changes)
        return bool(changes)

    def rank_anew(self) -> Changes:
        """Call it after a load. Return the changes of the validation data."""
        changes, found = self._state.changes, Changes()
        hooks, now = by_uid(self._state.hooks()), self._state.script.validation_data
        for uid, then in self._state.saved_validation_data.items():
            if uid not in now or not differ(then, now[uid]):
                continue
            if 'ranks' not in changes or not any(x['is_a_part'] for x in (then, now[uid]) if x):
                old, new = (f'{x["items"]} items' if x else 'a stream' for x in (then, now[uid]))
                found[f'{uid}.data'] = (old, new if new != old else new.replace(' ', ' other '))
        stale = {*changes, *found}
        for uid, hook in hooks.items():
            own = {f'{uid}.{key}' for key in ('data', 'metric', 'maximize')}
            if isinstance(hook, ValidationHook) and stale & {*own, 'loss_weights'}:
                self._restart(uid, hook)
            elif isinstance(hook, RollbackHook) and 'loss_weights' in stale:
                hook.forget_usual_values()
        return found

    def _restart(self, uid: str, hook: ValidationHook) -> None:
        run, hooks = self._run, self._state.hooks()
        if self._state.reason is Reason.RESUME:
            metric, _ = self._state.changes.get(f'{uid}.metric', (hook.metric, None))
            run.checkpoints.writer.keep_former_best(best_link(metric, hook.name), best_of(hook))
        hook.rank_anew()
        run.final_validation.forget(uid)
        for other in hooks if hook is kinds.validation_hooks(hooks)[0] else ():
            if isinstance(other, LRSchedulerHook) and other.steps_on_scores:
                other.load_state_dict(other.with_counts_of({}))
