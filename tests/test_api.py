"""A name is public if api.txt lists it. Each line there is a promise.

A line may go only with its upgrade step in CHANGELOG.rst.

To make a name public, add its line by hand. A member that is not listed is internal.
"""

import enum
import inspect
import operator
import re
from pathlib import Path

import pytest
import torch

import padertrainer as pt
from tests.helpers import Net

LINES = Path(__file__).with_name('api.txt').read_text().splitlines()
CLOSED = ['Services', 'Phase']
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


def signature(function, listed):
    """Return the signature as text, without optional arguments that were added after `listed`."""
    parameters = list(inspect.signature(function).parameters.values())
    known = re.findall(r'[( *](\w+)(?=[=,)])', listed)
    kept = []
    for p in reversed(parameters):
        shifts_others = p.kind is not p.KEYWORD_ONLY and any(q.kind < q.KEYWORD_ONLY for q in kept)
        if p.name in known or p.default is p.empty or shifts_others:
            default = '<stdout>' if p.name == 'file' else p.default
            kept.insert(0, p.replace(annotation=p.empty, default=default))
    return str(inspect.Signature(kept))


def is_ours(kind):
    return kind.__module__.startswith('padertrainer.')


def instance_attributes(kind):
    built_elsewhere = issubclass(kind, (torch.nn.Module, enum.Enum, tuple))
    needs_files = kind is pt.data.TarShards  # it lists no attribute
    if built_elsewhere or needs_files or not (is_ours(kind) and inspect.isfunction(kind.__init__)):
        return set()
    parameters = inspect.signature(kind).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return set(vars(kind(**{p.name: ARGUMENTS[p.name] for p in required})))


def members(kind):
    """Return the names of the methods and attributes of `kind` and its instances."""
    return instance_attributes(kind).union(*map(vars, filter(is_ours, kind.__mro__)))


def split(line):
    """Return the dotted name of a line, and the signature or the bases that follow it."""
    return re.fullmatch(r'([\w.]+)(.*)', line).groups()


def holds(value, listed):
    if listed.startswith(': class'):
        bases = iter(base.__name__ for base in getattr(value, '__mro__', ())[1:])
        wanted = re.findall(r'\w+', listed.removeprefix(': class'))
        return inspect.isclass(value) and all(name in bases for name in wanted)  # in this order
    value = getattr(value, '__func__', value)
    return listed == (signature(value, listed) if inspect.isfunction(value) else '')


def broken(lines, exported):
    """Return the lines that do not hold for `exported`, which maps dotted names to objects."""
    listed = dict(map(split, lines))
    described = {id(value) for name, value in exported.items() if listed.get(name)}
    promised, faults = {}, []
    for name, rest in listed.items():
        owner, _, member = name.rpartition('.')
        if name in exported:
            value = exported[name]
            is_alias = not rest and id(value) in described
            if not (is_alias or (holds(value, rest) and (rest or not inspect.isclass(value)))):
                faults.append(name + rest)
        elif inspect.isclass(exported.get(owner)):
            promised.setdefault(exported[owner], {})[member] = rest
        else:
            faults.append(name + rest)
    for name, kind in exported.items():
        if inspect.isclass(kind) and listed.get(name):
            # A class must also keep the promises of its bases, unless it lists its own version.
            wanted = {
                k: x for base in kind.__mro__[::-1] for k, x in promised.get(base, {}).items()
            }
            present = members(kind)
            faults += [
                f'{name}.{member}{rest}'
                for member, rest in wanted.items()
                if member not in present or not holds(getattr(kind, member, None), rest)
            ]
    return faults


def exports():
    modules = [pt, *(operator.attrgetter(name)(pt) for name in MODULES.split())]
    return {f'{m.__name__}.{key}': getattr(m, key) for m in modules for key in m.__all__}


def test_each_line_holds():
    assert len({split(line)[0] for line in LINES}) == len(LINES)
    assert broken(LINES, exports()) == []


def test_each_exported_name_is_listed():
    assert exports().keys() - {split(line)[0] for line in LINES} == set()


@pytest.mark.parametrize('name', CLOSED)
def test_closed_classes_have_only_listed_members(name):
    prefix = f'padertrainer.train.hooks.{name}.'
    listed = {split(line)[0].removeprefix(prefix) for line in LINES if line.startswith(prefix)}
    present = members(getattr(pt.train.hooks, name))
    assert {member for member in present if not member.startswith('_')} == listed - {'__init__'}


def make_class(name='Kind', bases=(), **body):
    return type(name, bases, {'__module__': 'padertrainer.kinds', **body})


@pytest.mark.parametrize(
    ('method', 'is_compatible'),
    [
        (lambda self, x=1: 0, True),
        (lambda self, x=1, y=2: 0, True),
        (lambda self, x=1, *, y=2: 0, True),
        (lambda self, y=2, x=1: 0, False),
        (lambda self, x=1, *, y: 0, False),
        (lambda self, *, x=1: 0, False),
        (lambda self, x=2: 0, False),
        (lambda self, y=1: 0, False),
        (lambda self: 0, False),
        (property(len), False),
    ],
)
def test_which_changes_of_a_method_are_compatible(method, is_compatible):
    lines = ['Base: class()', 'Base.method(self, x=1)', 'Kind: class(Base)']
    base = make_class('Base', method=lambda self, x=1: 0)
    kind = make_class(bases=(base,), method=method, unlisted=lambda self: 0)
    expected = [] if is_compatible else ['Kind.method(self, x=1)']
    assert broken(lines, {'Base': base, 'Kind': kind}) == expected


def test_lost_names_members_and_bases_are_found():
    lines = ['gone(x)', 'Kind: class(Base)', 'Kind.size']
    assert broken(lines, {'Kind': make_class()}) == lines


def test_the_list_does_not_depend_on_who_defines_a_member():
    def initialise(self):
        self.size = 1

    def method(self, x=1):
        pass

    flat = make_class(__init__=initialise, method=method)
    base = make_class('Internal', method=method)
    derived = make_class(bases=(base,), __init__=lambda self: None, size=property(len))
    lines = ['Kind: class()', 'Kind.__init__(self)', 'Kind.method(self, x=1)', 'Kind.size']
    assert broken(lines, {'Kind': flat}) == broken(lines, {'Kind': derived}) == []
