"""Every name and signature that a user can reach is a promise, whichever class defines it.

After adding one, write the list again with `python -m tests.test_api`. A line may never go.
"""

import enum
import inspect
import operator
from pathlib import Path

import torch

import padertrainer as pt
from tests.helpers import Net

FROZEN = Path(__file__).with_name('api.txt')
MODULES = """
base configurable io utils data data.batch data.utils summary summary.tbx_utils summary.tfevents
summary.model_info train train.trainer train.hooks train.trigger train.optimizer train.runtime_tests
"""
#: A value for each argument that a public constructor requires.
ARGUMENTS = {
    'breakpoints': [(1, 1)],
    'dataset': [0],
    'gradient_clipping': None,
    'iterator': [0],
    'lr_scheduler': torch.optim.lr_scheduler.StepLR(torch.optim.SGD(Net().parameters()), 1),
    'model': Net(),
    'name': 'name',
    'optimizer': pt.optimizer.Adam(),
    'period': 1,
    'stop_trigger': (1, 'epoch'),
    'storage_dir': 'unused',
    'trainer': None,
    'trigger': (1, 'epoch'),
    'unit': 'epoch',
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [
        p.replace(annotation=p.empty, default='<stdout>' if p.name == 'file' else p.default)
        for p in parameters
    ]
    return str(inspect.Signature(plain))


def is_ours(kind):
    return kind.__module__.startswith('padertrainer.')


def instance_attributes(kind):
    built_elsewhere = issubclass(kind, (torch.nn.Module, enum.Enum, tuple))
    if built_elsewhere or not (is_ours(kind) and inspect.isfunction(kind.__init__)):
        return set()
    parameters = inspect.signature(kind).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return set(vars(kind(**{p.name: ARGUMENTS[p.name] for p in required})))


def members(kind):
    """Return the methods, with their signatures, and the attributes of `kind` and its instances."""
    names = instance_attributes(kind).union(*map(vars, filter(is_ours, kind.__mro__)))
    found = set()
    for name in names:
        if not name.startswith('_') or name in ('__init__', '__call__'):
            member = getattr(kind, name, None)
            member = getattr(member, '__func__', member)
            found.add(name + signature(member) if inspect.isfunction(member) else name)
    return found


def describe(name, value, public):
    """A class lists what it has beyond its public bases, and what it lacks of them."""
    if not inspect.isclass(value):
        return [name + signature(value) if inspect.isfunction(value) else name]
    bases = [base for base in value.__mro__[1:-1] if base in public or not is_ours(base)]
    bases = [base for base in bases if base.__name__ != 'ReprEnum']  # new in Python 3.11
    own = members(value)
    inherited = set().union(*map(members, bases))
    names = {line.partition('(')[0] for line in own}
    lacking = {line for line in inherited if line.partition('(')[0] not in names}
    return [
        f'{name}: class({", ".join(base.__name__ for base in bases)})',
        *(f'{name}.{line}' for line in sorted(own - inherited)),
        *(f'{name} lacks {line}' for line in sorted(lacking)),
    ]


def public_api():
    modules = [pt, *(operator.attrgetter(name)(pt) for name in MODULES.split())]
    values = {f'{m.__name__}.{key}': getattr(m, key) for m in modules for key in sorted(m.__all__)}
    public = [value for value in values.values() if inspect.isclass(value)]
    lines, seen = [], set()
    for name, value in values.items():
        lines += [name] if id(value) in seen else describe(name, value, public)
        seen.add(id(value))
    return lines


def test_the_public_api_is_unchanged():
    assert public_api() == FROZEN.read_text().splitlines()


def test_the_list_does_not_depend_on_who_defines_a_member():
    def kind(bases=(), **body):
        return type('Kind', bases, {'__module__': 'padertrainer.kinds', **body})

    def initialise(self):
        self.size = 1

    def method(self, x=1):
        pass

    flat = kind(__init__=initialise, method=method)
    split = kind((kind(method=method),), __init__=lambda self: None, size=property(len))
    expected = ['Kind: class()', 'Kind.__init__(self)', 'Kind.method(self, x=1)', 'Kind.size']
    assert describe('Kind', flat, []) == describe('Kind', split, []) == expected


if __name__ == '__main__':
    FROZEN.write_text('\n'.join(public_api()) + '\n')
