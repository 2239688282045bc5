"""The checkpoints of a run: what they hold besides the trainer's state, saving and loading."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Protocol

from padertrainer import _console, _ranks
from padertrainer._checks import positive
from padertrainer._event_files import BACK_OFF
from padertrainer._types import Checkpoint, Device, PathLike, UserHook, UserValue
from padertrainer.checkpoint import ranking, recovery
from padertrainer.checkpoint.entries import check_entries
from padertrainer.checkpoint.loading import has_loaded_weights
from padertrainer.checkpoint.lock import is_locked_here, locked
from padertrainer.checkpoint.retention import LATEST, UNLESS_ROTATED, Cause, Keepers, file_name
from padertrainer.checkpoint.store import Retention
from padertrainer.summary import output
from padertrainer.train import trigger as triggers
from padertrainer.train.distributed import meta_model
from padertrainer.train.hooks import AnnealingHook, CheckpointHook, Phase, SummaryHook, kinds
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim.rate_watch import RateWatch
from padertrainer.train.optimizer import scale_rates, spelled_rates
from padertrainer.train.requests import LOADING, SAVING, OwnPaths, Rollback, Save, Stop, When
from padertrainer.train.saving import rank_parts, run_folder, trigger_state
from padertrainer.train.saving.other_runs import Branch, refuse_another_origin
from padertrainer.train.saving.trainer_state import Reason
from padertrainer.train.saving.writer import Writer

if TYPE_CHECKING:
    from padertrainer.train.run import Run

_SECONDS_BETWEEN_LOOKS = 10
#: A run that has not saved for so long saves, unless its pauses would pass this share of its time.
_MOST_UNSAVED_SECONDS, _SHARE_OF_PAUSES = 15 * 60, 0.01
#: The hooks that have been in a run, by their id.
_used_hooks: weakref.WeakValueDictionary[int, UserHook] = weakref.WeakValueDictionary()


class Part(Protocol):
    def state_dict(self) -> UserValue: ...

    def load_state_dict(self, state: UserValue, /) -> None: ...


class Checkpoints:
    """Decides when a run is saved and loaded. The `Writer` writes the files."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._state = run, run.trainer, run.state
        self._requests = run.requests
        self.writer = Writer(run.trainer, self._announce)
        #: Whether a checkpoint of the present iteration exists.
        self.is_saved = False
        #: The iteration and the cause of the last save, or of the one that is being made.
        self._saved_at, self._cause = -1, Cause.REGULAR
        self._keeper: str | None = None
        self._has_ended = False
        self._timed_save_at: float = _MOST_UNSAVED_SECONDS
        self._next_look = 0.0
        self._rollback_target = LATEST
        self._is_at_own_start = True
        #: The rankings that a completed run was resumed with, until anything else happens.
        self._completed_with: list[UserValue] | None = None

    # What a resume needs besides the trainer's `state_dict`: a checkpoint's entry 'run'

    def _parts(self) -> dict[str, Part]:
        """Return the parts by name, in the order of loading. `rank_parts` says which are shared."""
        run = self._run
        return {
            'splits': run.splits,
            'feed': run.data,
            'tally': run.progress,
            'pre_step': run.pre_step,
            'random': run.pre_step.random,
            'dropped_in_a_row': run.update.guard,
            'record': run.recorder,
            'validation': run.validations,
            'provisional': run.final_validation,
            'asked_rate': run.asked_rate,
            'summaries': _Summaries(run),
        }

    def _collect(self) -> Checkpoint:
        """All ranks must call it."""
        run, state = self._run, self._state
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return {
            **rank_parts.gather(parts, run.device),
            'iteration': self._trainer.iteration,
            'seed': state.seed,
            'start': (run.job.id, has_loaded_weights(self._trainer.model))
            if self._is_at_own_start
            else None,
            'evaluation_seed': state.evaluation_seed,
            # `TrainerState.load` loads the triggers, as a load outside a run needs them too.
            'triggers': trigger_state.get_own(state.hooks()),
            'other_triggers': trigger_state.get_others(run.events.listeners),
        }

    def load_parts(self) -> None:
        """Take the data, the generators and all else to where the loaded checkpoint has them."""
        trainer, saved = self._trainer, self._state.resume_state
        states = rank_parts.for_a_resume(saved, self._run.device, trainer.iteration, trainer.epoch)
        for name, part in self._parts().items():
            if name in states:
                part.load_state_dict(states[name])
            if name == 'feed':
                self._run.data.divide()
        self._run.recorder.cut_file(
            is_counted='record' in states or self._state.reason is Reason.BRANCH
        )
        if trainer.iteration < 0:  # the checkpoint was saved before any training
            trainer.iteration = trainer.epoch = 0

    def _roll_back_parts(self, checkpoint: Checkpoint, before_hooks: Checkpoint) -> None:
        """The data, the generators and the totals of dropped updates do not go back."""
        run, states = self._run, rank_parts.of_this_rank(checkpoint.get('run'))
        if 'pre_step' in states:
            run.pre_step.load_state_dict(states['pre_step'])
        run.update.note_optimizers()
        run.update.guard.reset()
        run.recorder.note_rollback(before_hooks)
        run.final_validation.roll_back(states.get('provisional'))
        run.asked_rate.roll_back(states.get('asked_rate', 1.0))
        run.edited.rank_anew()

    # Starting

    def claim_folder(self, resume: bool | str, branch: Branch | None) -> bool:
        """Lock the folder, and return whether the run resumes."""
        folder, resources = self._trainer.storage_dir, self._run.resources
        start = run_folder.Start(
            has_loaded_weights(self._trainer.model), branch.given if branch else None
        )
        return _ranks.on_first(lambda: run_folder.claim(folder, resume, start, resources))

    def forget_earlier_runs(self, resumes: bool) -> None:
        """A sweep may give one hook to one trainer after another."""
        trainer, events = self._trainer, self._run.events
        used = [x for x in events.listeners if trainer.iteration >= 0 or id(x) in _used_hooks]
        if not resumes:
            trigger_state.restart(used)
            for hook, reset in events.table['reset_hook_state']:
                if id(hook) in map(id, used):
                    reset()
        for hook in used if trainer.iteration < 0 else ():
            if isinstance(hook, AnnealingHook):
                hook.scale = None
        for hook in events.hooks:
            with contextlib.suppress(TypeError):  # it has slots
                _used_hooks[id(hook)] = hook

    def start_anew(self) -> None:
        self._state.resume_state = None
        self._state.totals.load({})
        _ranks.on_first(self.writer.store.start_over)
        self._trainer.iteration = self._trainer.epoch = 0

    def resume(self, branch: Branch | None) -> None:
        trainer, state = self._trainer, self._state
        given = branch.argument if branch else state.origin_argument
        state.resume_state = None  # an override of `load_checkpoint` may not set it
        self._is_at_own_start = False
        trainer.load_checkpoint()  # through the instance, so that an override is called
        _ranks.on_first(lambda: refuse_another_origin(given, state, trainer))
        stops = [x for x in kinds.stop_triggers(state.hooks()) if triggers.is_built_in(x)]
        if not any(triggers.may_fire(x, trainer.iteration, trainer.epoch) for x in stops):
            rates = ', '.join(spelled_rates(trainer.optimizer))
            _console.say(
                f'Resuming at iteration {trainer.iteration}, epoch {trainer.epoch}, with the '
                f'learning rate {rates}.'
            )
        elif self._run.job.completed_at == trainer.iteration:
            self._completed_with = self._rankings()
        self.is_saved = True

    def note_update(self) -> None:
        self.is_saved = self._is_at_own_start = False
        self._completed_with = None

    def note_started(self) -> None:
        """Called after `on_train_start`, in which a hook may build triggers or freeze layers."""
        trainer, state = self._trainer, self._state
        saved = (state.resume_state or {}).get('other_triggers', {})
        trigger_state.set_others_again(self._run.events.listeners, saved, trainer)
        state.script.trainable.note_started(trainer.model)
        state.reason = Reason.ROLLBACK

    # Requests

    @property
    def _phase(self) -> Phase:
        """An evaluation counts as an update: the model has another mode, maybe other weights."""
        stage, phase = self._run.stages.innermost, self._run.phase
        is_evaluating = stage is not None and stage.name != 'train'
        return Phase.UPDATING if is_evaluating and phase is not Phase.FAILED else phase

    @property
    def _rankers(self) -> list[UserHook]:
        return kinds.validation_hooks(self._state.hooks())

    def _rankings(self) -> list[list[recovery.Entry]]:
        return [list(ranker.ckpt_ranking) for ranker in self._rankers]

    def saves_at_end(self) -> bool:
        return bool(kinds.of_kind(self._state.hooks(), CheckpointHook))

    def save_is_due(self) -> bool:
        return Save in self._requests.pending and not self._run.ranks.has_peers

    def _asked_save(self) -> Save:
        """A built-in hook's file rotates. One that other code has asked for stays."""
        caller = self._run.pre_step.caller if self._phase is Phase.BOUNDARY else None
        return Save(keeper=None if kinds.save_triggers([caller]) else UNLESS_ROTATED)

    def request_save(self) -> None:
        self._requests.add(self._asked_save())

    def is_overdue(self) -> bool:
        """All ranks give the same answer, once they have agreed on the time."""
        return self._run.progress.clock.read() >= self._timed_save_at and self.saves_at_end()

    def request_timed_save(self) -> None:
        if self.is_overdue() and not self.is_saved:
            self._requests.add(Save(is_extra=True, is_timed=True), is_agreed=True)

    def request_final_save(self) -> None:
        if self.saves_at_end() and not self.is_saved:
            self._requests.add(Save(is_extra=True), is_agreed=True)

    def request_rollback(self, to: str, lr_factor: float) -> None:
        if self._run.phase is Phase.FAILED:
            warnings.warn('roll_back does nothing: the run has failed.', stacklevel=4)
        else:
            self._requests.add(Rollback(LATEST if to == 'latest' else to, lr_factor))

    def request_checked_rollback(self, to: PathLike, lr_factor: float) -> None:
        """Request a rollback for the arguments of `trainer.roll_back`."""
        positive('lr_factor', lr_factor)
        if to == 'best' and not self._rankers:
            raise ValueError("to='best' needs a validation hook, which says what is best.")
        if to not in ('latest', 'best'):
            self.writer.wait()  # the file may still be on its way
            to = run_folder.checked_file(to, self.writer.folder)
        self.request_rollback(str(to), lr_factor)

    def serve_now(self, only_rollback: bool = False) -> bool:
        """Serve the requests, if the caller is a hook's `pre_step`. All ranks must call it."""
        if self._phase is not Phase.BOUNDARY:
            return False
        self._run.agree()
        return self.serve(only_rollback)

    def serve(self, only_rollback: bool = False) -> bool:
        """Carry out what all ranks have agreed on. Return whether that included a rollback."""
        run = self._run
        if run.events.table['on_not_finite'] and run.stage.readback.is_async:
            run.stage.readback.drain()  # a NaN from the GPU causes a rollback, not a failed save
            run.agree()
        has_rolled_back = self.serve_rollback()
        if not only_rollback:
            if save := self._requests.take(Save):
                self._serve_save(save)
            if own_paths := self._requests.take(OwnPaths):
                own_paths.warn_of_unsaved()
        return has_rolled_back

    def serve_rollback(self) -> bool:
        if rollback := self._requests.take(Rollback):
            self._roll_back(rollback)
        return rollback is not None

    # Saving

    def _serve_save(self, request: Save) -> None:
        self._run.wait_for_background()
        self._requests.drop(Save)
        self._note_cause(request)
        with self._run.in_phase(Phase.SERVING):
            self._trainer.save_checkpoint()  # through the instance, so that an override is called
        self.is_saved = True
        if self._has_ended:  # no rank may return from `train` before the file is there
            _ranks.on_first(self.writer.wait)

    def save(self, path: Path, may_lag: bool) -> None:
        """This is `save_checkpoint` in a run. `may_lag` allows writing in the background."""
        is_default = path == self.writer.folder / file_name(self._trainer.iteration)
        when, is_alone = SAVING[self._phase], _ranks.world_size() == 1
        if when is When.NOW:
            self._write_resumable(path, is_default, may_lag and not self._has_ended)
        elif when is When.NOW_IF_ALONE and is_alone:
            self._run.wait_for_background()
            self._note_cause(self._asked_save() if is_default else None)
            self._write_resumable(path, is_default, False)
        elif not is_default:
            if not is_alone:
                self._requests.add(OwnPaths(frozenset([(_ranks.rank(), str(path))])))
            self._write(path, None, None, False)
        elif when is When.REFUSE:
            warnings.warn(
                f'{path.name} is not saved: the run has failed, maybe within an update. '
                'To keep this state all the same, give save_checkpoint a path of your own.',
                stacklevel=3,
            )
        else:
            self.request_save()

    def has_regular_save(self) -> bool:
        """Return whether the present iteration has a file that no stop or signal has caused."""
        return self._saved_at == self._trainer.iteration and self._cause is Cause.REGULAR

    def _note_cause(self, request: Save | None) -> None:
        """Find out why the coming save happens. None is a save to a path of the user's."""
        self._has_ended = self._run.phase is Phase.ENDED
        if request is None or (self._has_ended and self._saved_at == self._trainer.iteration):
            return  # writing the final file again does not change why it exists
        if not request.is_extra or self.has_regular_save():
            self._cause = Cause.REGULAR
        elif request.is_timed:
            self._cause = Cause.TIMER
        else:
            is_stop = Stop in self._requests.pending and not self._requests.signal
            self._cause = Cause.STOP if is_stop else Cause.SIGNAL
        self._saved_at, self._keeper = self._trainer.iteration, request.keeper

    def keepers(self, saving: str) -> Keepers:
        """Return the files that the hooks want. It trims the rankings, which the hooks save."""
        run = self._run
        uids = {id(hook): uid for uid, hook in by_uid(run.events.hooks).items()}
        kept: Keepers = {uid: [] for uid in uids.values()}
        kept['the final validation'] = run.final_validation.held_files()
        for ranker in self._rankers:
            ranking.trim(ranker, saving)
            kept[uids[id(ranker)]] += [x for x, _ in ranker.ckpt_ranking[: ranker.max_checkpoints]]
        for hook, kept_files in run.events.table['kept_files']:
            kept[uids[id(hook)]] += kept_files(self._trainer, saving)
        return kept

    def _retention(self, saving: str) -> Retention:
        kept, keep_last, keeper = self.keepers(saving), self._trainer.keep_last, self._keeper
        limits = [ranker.max_checkpoints for ranker in self._rankers]
        if keep_last is not None:
            kept[UNLESS_ROTATED] = []
        elif limits and None not in limits:
            keep_last = 1
        elif self._cause is not Cause.TIMER and not any(saving in x for x in kept.values()):
            keeper = keeper or UNLESS_ROTATED
        return Retention(ranking.links(self._rankers), kept, keep_last, self._cause, keeper)

    def _write_resumable(self, path: Path, in_store: bool, background: bool) -> None:
        state, start = self._state, perf_counter()
        # Keep a completed run's final file: the repeated `pre_step` may have changed its weights.
        if in_store and self._completed_with == self._rankings() and _ranks.on_first(path.exists):
            self._requests.drop(Save)
            return
        self._run.ranks.check_weights()
        # After the end, the final checkpoint is written again with the resume state that it had.
        saved = state.present_resume_state() if self._has_ended else None
        state.resume_state = saved = saved or self._collect()
        if not in_store:
            return self._write(path, saved, None, background)
        self._requests.drop(Save)
        saved = {**saved, 'is_regular': self._cause is Cause.REGULAR}
        self._write(path, saved, self._retention(path.name), background)
        wait = max(_MOST_UNSAVED_SECONDS, (perf_counter() - start) / _SHARE_OF_PAUSES)
        self._timed_save_at = _ranks.from_first(self._run.progress.clock.read() + wait)

    def _write(
        self, path: Path, saved: Checkpoint | None, retention: Retention | None, background: bool
    ) -> None:
        compose, in_store = partial(self._state.compose, saved), retention is not None
        with self._run.in_phase(Phase.CHECKPOINTING):
            self.writer.save(path, compose, in_store, retention, background)

    def _announce(self, path: Path) -> None:
        with self._run.in_phase(Phase.CHECKPOINTING):
            self._run.stages.current.events.on_checkpoint_saved(path)

    def poll(self) -> None:
        """If the checkpoints are gone, save soon and do not wait for the trigger."""
        self.writer.poll()
        now = self._run.progress.clock.read()
        if now > self._next_look or self.writer.has_lost_a_write:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            if _ranks.rank() == 0 and self.writer.has_vanished():
                self._requests.add(Save())

    def wait_and_check_folder(self) -> None:
        self.writer.wait()
        if _ranks.on_first(self.writer.has_vanished):
            _ranks.on_first(self._lock_again)
            self.writer.start_in_empty_folder(self._rankers)
            self._requests.add(Save())

    def _lock_again(self) -> None:
        """The lock may have gone with the folder."""
        if not is_locked_here(self._trainer.storage_dir):
            self._run.resources.enter_context(locked(self._trainer.storage_dir))

    # Loading

    def load(self, map_location: Device) -> None:
        """This is `load_checkpoint` in a run."""
        run, state, phase = self._run, self._state, self._phase
        if LOADING[phase] is When.LATER:
            self._requests.add(Rollback())
        elif phase is Phase.OPENING:
            path, content = self.writer.newest(map_location)
            state.resume_state = state.load(state.decode(content, run.device))
            self._cause = self.writer.recover(path, content, self._rankers)
            self._saved_at = self._trainer.iteration
        elif phase is Phase.FAILED:  # the other ranks may not answer
            state.load(state.decode(self.writer.store.newest(map_location)[1], run.device))
        elif phase is Phase.SERVING:
            self._load_rollback_target()
        else:
            run.agree(loads=True)
            had_asked = Save in self._requests.pending
            self._roll_back(Rollback(), through_trainer=False)
            if phase is Phase.ENDED and not had_asked:
                self._requests.drop(Save)  # a look at earlier weights must not delete later files

    def _roll_back(self, rollback: Rollback, through_trainer: bool = True) -> None:
        """Go back, and request the save that makes this final and deletes the later files."""
        run, trainer, factor = self._run, self._trainer, rollback.lr_factor
        name = ranking.best_of(self._rankers[0]) if rollback.to == 'best' else rollback.to
        # A validation may just have ranked the present state, whose file is yet to be written.
        if name != file_name(trainer.iteration) or Save not in self._requests.pending:
            self._rollback_target = _ranks.on_first(lambda: self._choose_target(name))
            if through_trainer:
                with run.in_phase(Phase.SERVING):
                    trainer.load_checkpoint()  # through the instance, so that an override is called
            else:
                self._load_rollback_target()
        if run.phase is not Phase.ENDED:
            self._saved_at, self._cause = trainer.iteration, Cause.REGULAR
        self._requests.add(Save(), is_agreed=True)
        with run.in_phase(Phase.CHECKPOINTING):
            if factor != 1:
                scale_rates(trainer.optimizer, factor)
            run.events.on_rollback(factor)
        if factor != 1:
            informed = [hook for hook, _ in run.events.table['on_rollback']]
            run.pre_step.rate_watch = RateWatch(trainer, factor, informed)

    def _choose_target(self, name: str | None) -> str:
        self.writer.wait()
        if name == LATEST and self._run.phase is not Phase.ENDED:
            name = recovery.latest_regular(self.writer.store)
        return recovery.intact_target(self.writer.store, name, self._rankers)

    def _load_rollback_target(self) -> None:
        run, trainer, state = self._run, self._trainer, self._state
        path = self.writer.folder / self._rollback_target
        content = meta_model.read_for_training(trainer, path)
        check_entries(content, path)
        run.stage.readback.clear()
        rankings, self._completed_with = self._rankings(), None
        checkpoint = state.decode(content, run.device)
        before_hooks = dict(checkpoint)
        with run.in_phase(Phase.CHECKPOINTING):
            state.load(checkpoint)
        state.resume_state = None
        self._roll_back_parts(checkpoint, before_hooks)
        self.writer.abandon_later(self._rollback_target, self._rankers, rankings)
        trainer.train_timer.clear()
        trainer.model.create_snapshot = True
        output.forget_from(trainer.writer, trainer.iteration + 1, BACK_OFF)


class _Summaries:
    """What each summary has collected in its present interval."""

    def __init__(self, run: Run) -> None:
        self._run, self._hooks = run, run.events.summary_hooks

    def state_dict(self) -> list[Checkpoint]:
        return [
            {'create_snapshot': hook.create_snapshot}
            | (hook.unwritten(self._run.trainer.model) if isinstance(hook, SummaryHook) else {})
            for hook in self._hooks
        ]

    def load_state_dict(self, states: list[Checkpoint]) -> None:
        run = self._run
        # A run that came to its end here has written this part. A branch has no use for it.
        goes_on = (
            run.job.completed_at != run.trainer.iteration and run.state.reason is Reason.RESUME
        )
        for hook, state in zip(self._hooks, states, strict=False):
            run.trainer.model.create_snapshot = hook.create_snapshot = state['create_snapshot']
            if goes_on and 'summary' in state and isinstance(hook, SummaryHook):
                hook.go_on_with(state, run.trainer.model)
