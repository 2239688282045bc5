"""Recognising padertorch's objects, by the module and the name of their classes."""

from collections.abc import Callable

HOOKS = 'padertorch.train.hooks'
TRIGGERS = 'padertorch.train.trigger'


def derives_from(value: object, module: str, *names: str) -> bool:
    """Like isinstance, for classes of a module that may not be installed."""
    return any(kind.__module__ == module and kind.__name__ in names for kind in type(value).__mro__)


def is_stop(error: BaseException) -> bool:
    return derives_from(error, HOOKS, 'StopTraining')


def is_empty_event(method: Callable[..., object]) -> bool:
    """Whether `method` is one of those that padertorch's Hook defines to do nothing."""
    function = getattr(method, '__func__', method)
    return getattr(function, '__module__', '') == HOOKS and method.__qualname__.startswith('Hook.')


def trigger_recipe(trigger: object) -> tuple[str, tuple[object, ...]] | None:
    """Return the class name and the arguments that rebuild one of padertorch's own triggers."""
    if type(trigger).__module__ != TRIGGERS:
        return None
    fields = vars(trigger)
    if 'period' in fields:
        return type(trigger).__name__, (fields['period'], fields['unit'])
    return type(trigger).__name__, tuple(fields.get('triggers') or [fields['trigger']])


def takes_plain_means(modify_summary: object) -> bool:
    """Whether this is the method that padertorch's Model defines, and no override."""
    function = getattr(modify_summary, '__func__', None)
    return getattr(function, '__module__', '') == 'padertorch.base'
