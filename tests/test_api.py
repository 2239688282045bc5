"""Every public name and signature is a promise.

After adding one, write the list again with `python -m tests.test_api`.
"""

import inspect
import operator
from pathlib import Path

import padertrainer as pt
from padertrainer.train.steps import Steps

FROZEN = Path(__file__).with_name('api.txt')
MODULES = """
base configurable io utils data data.batch data.utils summary summary.tbx_utils summary.tfevents
summary.model_info train train.trainer train.hooks train.trigger train.optimizer train.runtime_tests
"""


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [
        p.replace(annotation=p.empty, default='<stdout>' if p.name == 'file' else p.default)
        for p in parameters
    ]
    return str(inspect.Signature(plain))


def describe(name, value):
    if inspect.isclass(value):
        bases = [base for base in value.__bases__ if base is not Steps]
        yield f'{name}: class({", ".join(base.__name__ for base in bases)})'
        members = {**(vars(Steps) if value is pt.Trainer else {}), **vars(value)}
        for key, member in sorted(members.items()):
            if not key.startswith('_') or key in ('__init__', '__call__'):
                yield from describe(f'{name}.{key}', getattr(member, '__func__', member))
    else:
        yield name + signature(value) if inspect.isfunction(value) else name


def public_api():
    lines, seen = [], set()
    for module in [pt, *(operator.attrgetter(name)(pt) for name in MODULES.split())]:
        for key in sorted(module.__all__):
            name, value = f'{module.__name__}.{key}', getattr(module, key)
            lines += [name] if id(value) in seen else describe(name, value)
            seen.add(id(value))
    return [line for line in lines if '.optimizer_cls.' not in line]


def test_the_public_api_is_unchanged():
    assert public_api() == FROZEN.read_text().splitlines()


if __name__ == '__main__':
    FROZEN.write_text('\n'.join(public_api()) + '\n')
