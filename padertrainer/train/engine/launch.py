"""Before and after the loop: checks, the lock, the device, the writer."""

import contextlib
from typing import Any

from torch.nn.parameter import is_lazy

from padertrainer import _console, _ranks
from padertrainer._checks import one_of
from padertrainer.checkpoint.lock import locked
from padertrainer.checkpoint.store import Store
from padertrainer.data.module import check_iterable
from padertrainer.summary.output import SilentWriter, open_writer
from padertrainer.summary.tfevents import event_files, read_events
from padertrainer.train.compute import devices, parallel
from padertrainer.train.engine import dispatch, resuming
from padertrainer.train.engine.loop import Run
from padertrainer.train.engine.measuring import assigned
from padertrainer.train.engine.signals import Signals
from padertrainer.train.hooks import EmissionsTrackerHook, ProgressBarHook
from padertrainer.train.hooks.checkpoint import stop_trigger_of
from padertrainer.train.hooks.validation import validation_hooks
from padertrainer.train.optimizer import follow_model


def train(
    trainer: Any, data: Any, progress_bar: bool, track_emissions: bool, resume: Any, device: Any
) -> None:
    check_iterable('train_dataset', data)
    one_of('resume', resume, (False, True, 'auto'))
    device = devices.resolve(trainer.device if device is None else device)
    _check_setup(trainer)
    follow_model(trainer.optimizer, trainer.model)
    extra: list[Any] = []
    if track_emissions:
        extra.append(EmissionsTrackerHook(trainer._summary_trigger))
    hooks = trainer._all_hooks()
    if progress_bar and not any(isinstance(hook, ProgressBarHook) for hook in hooks):
        extra.append(ProgressBarHook(stop_trigger_of(trainer)))
    validations = validation_hooks(hooks)
    for hook in validations:
        hook._dataset = None

    with contextlib.ExitStack() as stack:
        resumes = _ranks.on_first(lambda: _claim_folder(trainer, resume, stack))
        stack.enter_context(_ranks.ending_all_on_error())
        sources = [data, *(hook.iterator for hook in validations)]
        stack.enter_context(dispatch.stage(trainer, 'train', sources, extra))
        run = Run(trainer, data, Signals())
        stack.enter_context(assigned(trainer, _run=run))
        (resuming.resume if resumes else resuming.start_anew)(run)
        _set_train_mode(trainer.model)
        stack.enter_context(parallel.placed(trainer, device, training=True))
        run.saver.start()
        trainer.optimizer_zero_grad()
        trainer.train_timer.clear()
        trainer.validate_timer.clear()
        writer = SilentWriter()
        if trainer.rank == 0:
            first_step = trainer.iteration + 1 if resumes else 0
            writer = open_writer(trainer.writer_cls, trainer.storage_dir, first_step)
        stack.callback(writer.close)
        stack.enter_context(assigned(trainer, writer=writer))
        stack.enter_context(run.signals)
        run.execute()


def _check_setup(trainer: Any) -> None:
    model = trainer.model
    if trainer._run is not None:
        raise RuntimeError('train was called while this trainer is training.')
    if hasattr(model, 'manual_step'):
        for given, what in (
            (trainer.world_size > 1, 'several ranks'),
            (trainer.accumulation == 'mean', "accumulation='mean'"),
            (trainer.compile is not False, 'compile (compile its submodules instead)'),
        ):
            if given:
                raise ValueError(f'A model with manual_step cannot train with {what}.')
    elif not hasattr(model, 'review') and all(
        step.__module__.startswith('padertrainer.') for step in (trainer.step, trainer.train_step)
    ):
        raise TypeError(
            f'The model, a {type(model).__name__}, has no review method. '
            'Derive it from pt.Model and define review(inputs, outputs).'
        )
    if trainer.world_size > 1 and any(map(is_lazy, model.parameters())):
        raise ValueError(
            'Lazy layers need their shapes before ranks share them. Call the model once.'
        )
    check_validations(trainer.hooks)


def check_validations(hooks: list[Any]) -> None:
    validations = validation_hooks(hooks)
    if sum(getattr(hook, 'n_back_off', 0) > 0 for hook in validations) > 1:
        raise ValueError('Only one validation hook may back off. Give the others n_back_off=0.')
    links = [hook._link for hook in validations]
    for hook in validations:
        if links.count(hook._link) > 1:
            raise ValueError(
                f'Two validation hooks would both link {hook._link}. Give each its own name.'
            )


def _claim_folder(trainer: Any, resume: Any, stack: contextlib.ExitStack) -> bool:
    """Lock the folder, and return whether the run resumes. A refusal changes nothing."""
    folder = trainer.storage_dir
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f'storage_dir={folder} is a file. Give a folder.')
    if folder.exists() or resume is not True:
        stack.enter_context(locked(folder))
    store = Store(trainer.checkpoint_dir)
    if resume is False and store.holds_progress():
        raise FileExistsError(
            f'storage_dir={folder} already holds checkpoints. '
            "Pass resume=True or 'auto' to go on, or choose a new folder."
        )
    if resume is True and not store.candidates() and not _died_in_first_save(store):
        store.newest()  # raises, with the remedy
    return bool(resume and store.candidates())


def _died_in_first_save(store: Store) -> bool:
    """Then `resume=trainer.checkpoint_dir.exists()` must be able to start the run."""
    files = event_files(store.folder.parent) if store.folder.is_dir() else []
    return bool(files) and not any(event.step for file in files for event in read_events(file))


def _set_train_mode(model: Any) -> None:
    if not model.training:
        model.train()
        return
    frozen: list[str] = []
    for name, module in model.named_modules():
        if not module.training and not name.startswith(tuple(f'{outer}.' for outer in frozen)):
            frozen.append(name)
    if frozen:
        _console.say(f'These modules stay in eval mode: {", ".join(frozen)}.')
