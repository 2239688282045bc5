"""Reading and writing configs as JSON or YAML. Errors name the file and the line."""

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
_JSON_TOKEN = re.compile(r'("(?:[^"\\\n]|\\.)*"?)(\s*:)?|[][{}]')


class _Fault(Exception):
    """An error in a config. Its arguments are the line number and the problem."""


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
    text = ''
    try:
        text = _decode(content) if isinstance(content, bytes) else content
        text = re.sub('\r\n?', '\n', text.lstrip('\ufeff'))
        config = _parse_json(text) if _is_json(suffix) else _parse_yaml(text)
    except _Fault as fault:
        line, problem = fault.args
        # Quote the line as a repr, so that tabs and unusual spaces are visible.
        quote = ''.join(
            f' The line reads {x[:60]!r}.' for x in text.split('\n')[line - 1 : line] if x
        )
        problem = ' '.join(problem.splitlines())[:300]
        raise ValueError(f'{name}, line {line}: {problem}.{quote}') from None
    if config is None:
        raise ValueError(f'{name} is empty.')
    return config


def _decode(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b'\n', 0, error.start) + 1
        raise _Fault(line, f'this is not {error.encoding}; save the file as UTF-8') from None


def _parse_json(text: str) -> Any:
    levels: list[set[str]] = []
    try:
        for token in _JSON_TOKEN.finditer(text):
            problem = None
            if token[0] in '[{':
                levels.append(set())
                if len(levels) > MOST_LEVELS:
                    problem = f'nested deeper than {MOST_LEVELS} levels'
            elif token[0] in ']}':
                levels = levels[:-1]
            elif token[2] and levels:
                key = token[1][1:-1].encode().decode('unicode_escape', 'replace')
                if key in levels[-1]:
                    problem = f'the key {token[1]} is a duplicate; remove one'
                levels[-1].add(key)
            if problem:
                raise _Fault(text.count('\n', 0, token.start()) + 1, problem)
        return json.loads(text) if text.strip() else None
    except json.JSONDecodeError as error:
        raise _Fault(error.lineno, f'{error.msg} at column {error.colno}') from None


def _parse_yaml(text: str) -> Any:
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
        _check_yaml(yaml.parse(text, Loader))
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        start = error.context_mark and f' ({error.context} in line {error.context_mark.line + 1})'
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _Fault(line, f'{error.problem}{start or ""}') from None
    except yaml.reader.ReaderError as error:
        raise _Fault(text.count('\n', 0, error.position) + 1, error.reason) from None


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
