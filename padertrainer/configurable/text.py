"""Reading and writing configs as JSON or YAML. Errors name the file."""

import collections
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from padertrainer._checks import one_of

MOST_BYTES = 1_000_000
MOST_LEVELS = 64
MOST_VALUES = 500_000  # A YAML alias counts as all the values that it stands for.

# Read `1e-3` as a number. YAML 1.1 takes it for a string, because it has no dot.
_FLOAT = ('tag:yaml.org,2002:float', re.compile(r'^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$'))
_FLOAT_STARTS = list('-+.0123456789')


class _Fault(Exception):
    """An error in a config. Its arguments are the line number, or None, and the problem."""


def _is_json(suffix: str) -> bool:
    name = '.' + suffix.lower().lstrip('.')
    return one_of('format', name, ('.json', '.yaml', '.yml')) == '.json'


def read(path: Path) -> Any:
    if path.suffix.lower() not in ('.json', '.yaml', '.yml'):
        raise ValueError(f'{path} is not named like a config. Give a .json, .yaml or .yml file.')
    with open(path, 'rb') as file:
        return parse(file.read(MOST_BYTES + 1), path.suffix, str(path))


def parse(content: str | bytes, suffix: str, name: str = 'The config') -> Any:
    if len(content) > MOST_BYTES:
        raise ValueError(f'{name} is larger than {MOST_BYTES} bytes. Keep data in other files.')
    # Both parsers take bytes in any encoding that their format allows.
    content = content.encode(errors='surrogatepass') if isinstance(content, str) else content
    try:
        config = _parse_json(content) if _is_json(suffix) else _parse_yaml(content)
    except _Fault as fault:
        line, problem = fault.args
        place = name if line is None else f'{name}, line {line}'
        raise ValueError(f'{place}: {" ".join(problem.splitlines())[:300]}.') from None
    if config is None:
        raise ValueError(f'{name} is empty.')
    return config


def _parse_json(content: bytes) -> Any:
    too_deep = _Fault(None, f'nested deeper than {MOST_LEVELS} levels')
    try:
        config = json.loads(content, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise _Fault(error.lineno, f'{error.msg} at column {error.colno}') from None
    except UnicodeDecodeError as error:
        raise _Fault(None, f'{error}; save the file as UTF-8') from None
    except RecursionError:
        raise too_deep from None
    level = [config]
    for _ in range(MOST_LEVELS + 1):
        containers = [x for x in level if isinstance(x, (list, dict))]
        level = [item for x in containers for item in (x.values() if isinstance(x, dict) else x)]
    if containers:
        raise too_deep
    return config


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise _Fault(None, f'the key {key!r} is a duplicate; remove one')
    return dict(pairs)


def _parse_yaml(content: bytes) -> Any:
    import yaml

    class Loader(getattr(yaml, 'CSafeLoader', yaml.SafeLoader)):  # type: ignore[misc]
        def construct_object(self, node: Any, deep: bool = False) -> Any:
            try:
                return super().construct_object(node, deep)
            except (ValueError, KeyError, IndexError, OverflowError, AttributeError) as error:
                raise _Fault(node.start_mark.line + 1, str(error)) from None

    # Keep dates as strings, as JSON does.
    Loader.add_constructor('tag:yaml.org,2002:timestamp', Loader.construct_yaml_str)
    Loader.add_implicit_resolver(*_FLOAT, _FLOAT_STARTS)
    try:
        _check_yaml(yaml.parse(content, Loader))
        return yaml.load(content, Loader)
    except yaml.MarkedYAMLError as error:
        start = error.context_mark and f' ({error.context} in line {error.context_mark.line + 1})'
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _Fault(line, f'{error.problem}{start or ""}') from None
    except yaml.reader.ReaderError as error:
        problem = f'{error.reason} at byte {error.position}; save the file as text in UTF-8'
        raise _Fault(None, problem) from None


def _check_yaml(events: Any) -> None:
    """Check limits and keys on the parser's events, before anything is built."""
    import yaml

    count = 0
    anchors: dict[Any, tuple[int, int]] = {}  # Each anchor's number of values, and its depth.
    stack: list[dict[str, Any]] = []
    for event in events:
        line, height = event.start_mark.line + 1, 0
        if isinstance(event, yaml.NodeEvent) and stack:
            parent = stack[-1]
            parent['items'] += 1
            if parent['is_mapping'] and parent['items'] % 2 and hasattr(event, 'value'):
                if event.value in parent['keys'] and event.value != '<<':
                    raise _Fault(line, f'the key {event.value!r} is a duplicate; remove one')
                parent['keys'].add(event.value)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _Fault(line, f'the alias *{event.anchor} is undefined or contains itself')
            size, height = anchors[event.anchor]
            count += size
        elif isinstance(event, yaml.ScalarEvent):
            if (
                not event.style
                and event.value[:1] in '+-0123456789'
                and event.value.count(':') > 99
            ):
                raise _Fault(line, 'this would be a huge number in base 60; put it in quotes')
            count += 1
            anchors[event.anchor] = (1, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            level: dict[str, Any] = {
                'anchor': event.anchor,
                'start': count,
                'is_mapping': is_mapping,
            }
            stack.append({**level, 'items': 0, 'keys': set(), 'height': 0})
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            level = stack.pop()
            height = level['height'] + 1
            anchors[level['anchor']] = (count - level['start'], height)
        if stack:
            stack[-1]['height'] = max(stack[-1]['height'], height)
        if len(stack) + height > MOST_LEVELS:
            raise _Fault(line, f'nested deeper than {MOST_LEVELS} levels')
        if count > MOST_VALUES:
            raise _Fault(line, f'the aliases expand to more than {MOST_VALUES} values')


def render(config: Any, suffix: str) -> str:
    if _is_json(suffix):
        from paderbox.io import dumps_json

        return dumps_json(config, sort_keys=False)
    import yaml

    class Dumper(yaml.SafeDumper):
        pass

    Dumper.add_implicit_resolver(*_FLOAT, _FLOAT_STARTS)  # The string '1e-3' then gets quotes.
    for kind in (np.ndarray, np.generic):
        Dumper.add_multi_representer(kind, lambda dumper, x: dumper.represent_data(x.tolist()))
    return yaml.dump(config, Dumper=Dumper, sort_keys=False)
