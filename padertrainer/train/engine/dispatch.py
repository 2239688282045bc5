"""Calling hooks: one table per stage, holding only the methods that are really there."""

import contextlib
import difflib
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from padertrainer import _ranks
from padertrainer.data.module import DataModule
from padertrainer.train.engine.measuring import assigned
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.hooks.base import Hook, Priority

_HOOKS_ONLY = ('pre_step', 'post_step', 'post_optimize', 'close')
_BRACKETS = ('setup', 'teardown')
EVENTS = (*_HOOKS_ONLY, *_BRACKETS, *(name for name in vars(Hook) if name.startswith('on_')))


def _method(owner: Any, event: str, is_hook: bool) -> Callable[..., Any] | None:
    method = getattr(owner, event, None)
    function = getattr(method, '__func__', None)
    if not callable(method) or function in (getattr(Hook, event), getattr(DataModule, event, 0)):
        return None
    if getattr(function, '__module__', '') == 'padertorch.train.hooks':
        return None if function.__qualname__.startswith('Hook.') else method  # type: ignore[union-attr]
    if event in _BRACKETS and not isinstance(owner, DataModule):  # the names are common ones
        try:
            inspect.signature(method).bind(None, None)
        except (TypeError, ValueError):
            return None
    return method if is_hook or event not in _HOOKS_ONLY else None


def warn_of_near_misses(owner: Any) -> None:
    """Warn about a method that was probably meant as an event, and would never be called."""
    is_hook = hasattr(owner, 'pre_step')
    for kind in type(owner).__mro__:
        if kind.__module__.split('.')[0] in ('torch', 'padertrainer', 'padertorch', 'builtins'):
            continue
        for name, value in vars(kind).items():
            if name in EVENTS or name.startswith('_') or not inspect.isfunction(value):
                continue
            if is_hook or name.startswith('on_'):
                cutoff = 0.7 if name.startswith('on_') else 0.85
                for event in difflib.get_close_matches(name, EVENTS, 1, cutoff):
                    warnings.warn(
                        f'{kind.__name__}.{name} is no event and is never called by the trainer. '
                        f'Did you mean {event}? If it is a helper, start its name with _.',
                        stacklevel=4,
                    )


def check_hook(hook: Any) -> None:
    if isinstance(hook, type) or not (
        isinstance(hook, Hook) or any(hasattr(hook, e) for e in EVENTS)
    ):
        raise TypeError(f'hook={hook!r} is not a hook. Give an instance of a subclass of Hook.')
    warn_of_near_misses(hook)


def _nothing(*args: Any) -> None:
    pass


class Events:
    """Each event is an attribute: `events.post_step(example, output, review)` calls them all.

    In training, a StopTraining only sets `stop`, so the remaining hooks still run.
    """

    def __init__(self, trainer: Any, hooks: Sequence[Any], others: Sequence[Any] = ()) -> None:
        self.trainer = trainer
        self.stop = False
        hook_ids = set(map(id, hooks))
        unique = {id(owner): owner for owner in (*hooks, *others)}.values()
        self.owners = sorted(
            unique,
            key=lambda x: (
                -getattr(x, 'priority', Priority.DEFAULT)
                if id(x) in hook_ids
                else -Priority.DEFAULT
            ),
        )
        self.table = {
            event: [m for x in self.owners if (m := _method(x, event, id(x) in hook_ids))]
            for event in EVENTS
        }
        for event, methods in self.table.items():
            setattr(self, event, self._caller(methods) if methods else _nothing)

    def __getattr__(self, event: str) -> Callable[..., None]:
        raise AttributeError(event)  # tells type checkers of the attributes above

    def _caller(self, methods: Sequence[Callable[..., Any]]) -> Callable[..., None]:
        trainer = self.trainer

        def call(*args: Any) -> None:
            for method in methods:
                try:
                    method(trainer, *args)
                except Exception as error:
                    self.absorb(error)

        return call

    def absorb(self, error: Exception) -> None:
        run = self.trainer._run
        if run is None or not is_stop(error):
            raise error
        run.events.stop = True

    def call_all(self, event: str, *args: Any, failed: bool) -> None:
        """Call all, whatever the others do. Unless already `failed`, raise the first error."""
        first = None
        for method in self.table[event]:
            try:
                method(self.trainer, *args)
            except Exception as error:
                if is_stop(error):
                    continue
                if failed or first is not None:
                    print(f'A further error, in {event}:', file=sys.stderr)
                    traceback.print_exception(error, chain=False)
                else:
                    first = error
        if first is not None:
            raise first


def listening(trainer: Any) -> Any:
    """Return a context in which `trainer._events` exists, also outside a stage."""
    events = trainer._events or Events(trainer, trainer._all_hooks(), [trainer.model])
    return assigned(trainer, _events=events)


@contextlib.contextmanager
def stage(
    trainer: Any, name: str, data: Sequence[Any], extra: Sequence[Any] = ()
) -> Iterator[None]:
    """Build the table for one call of `train`, `evaluate`, `test` or `predict`."""
    modules = list({id(x): x for x in data if isinstance(x, DataModule)}.values())
    events = Events(trainer, [*trainer._all_hooks(), *extra], [trainer.model, *modules])
    for module in modules:
        if not vars(module).get('_prepared'):
            warn_of_near_misses(module)
            if _ranks.local_rank() == 0:
                module.prepare_data()
            _ranks.anyone(False)  # the others wait for it
            vars(module)['_prepared'] = True
    with assigned(trainer, stage=name, _events=events):
        try:
            count = len(trainer.hooks)
            events.setup(name)
            if len(trainer.hooks) != count:  # `setup` has registered hooks
                for hook in trainer.hooks[count:]:
                    Events(trainer, [hook]).setup(name)
                events = Events(trainer, [*trainer.hooks, *extra], [trainer.model, *modules])
                trainer._events = events
            yield
        except BaseException:
            events.call_all('teardown', name, failed=True)
            raise
        events.call_all('teardown', name, failed=False)
