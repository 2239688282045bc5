"""Converting an older position in the data, which needs the live dataset."""

import copy
import enum
from collections.abc import Callable

import numpy as np

from padertrainer import _random
from padertrainer._types import Checkpoint, Dataset, Example, UserValue
from padertrainer.data.loader import Loader, Sizes
from padertrainer.data.position import search
from padertrainer.data.position.cursor import END, Cursor, warn_inexact
from padertrainer.data.position.digest import digest
from padertrainer.data.position.history import History
from padertrainer.data.position.stored_example import can_store


def upgraded(saved: Checkpoint, cursor: Cursor) -> Checkpoint:
    """Return a cursor's saved state in the current format."""
    state = {'drawn': (), 'order': None, 'must_refetch': False, **saved}
    if 'example' in saved and 'must_refetch' not in saved:
        state['may_lack_types'] = True
    if 'start' in saved:  # format 1 called `set_epoch` on samplers only
        state['start'] = {'epoch_is_set': False, **saved['start']}
    place = saved.get('mark', saved)
    if isinstance(cursor.source, Loader) and 'dealt' in place and 'sizes' not in place:
        checksum = saved['outline'] - cursor.history.outline()
        sizes = {'sizes': [(0, _sizes_with(checksum, cursor.source))]}
        state.update({'mark': {**place, **sizes}} if 'mark' in saved else sizes)
    if state.pop('format_1', False) and cursor.history.parts():
        _convert_paths(state, cursor)
    return state


def upgraded_validation(saved: Checkpoint, history: History) -> Checkpoint:
    """Return the saved state of a validation's data in the current format."""
    if 'format_1' not in saved:
        return saved
    old = _HistoryOfFormat1(history.source)
    old.rewind(saved.get('history', {}))
    return {**saved, 'history': history.capture()}


def _sizes_with(checksum: int, loader: Loader) -> Sizes:
    """Early files of format 2 have only the checksum of a Loader's arguments, and not its sizes."""
    # With `lengths`, the search would take too long.
    may_search = not loader.has_lengths() and checksum != loader.checksum()
    tries = ((size, None, loader.sizes[2]) for size in range(1, 4097) if may_search)
    return next((x for x in tries if loader.checksum_with(x) == checksum), loader.sizes)


# Format 1 searched less of a dataset, and so found some of its parts by other paths.


class _HistoryOfFormat1(History):
    def find_parts(self) -> dict[str, UserValue]:
        source: Dataset = self.source
        if type(source) in search.LISTS:
            return {}
        return search.walk(source, lambda _, x: search.children(x, thorough=False), most=2000)

    def keeps_its_own_state(self, part: UserValue) -> bool:
        return False


def _convert_paths(state: Checkpoint, cursor: Cursor) -> None:
    """Put each saved state into the dataset by its old path, and read it back by the present."""
    old, history = _HistoryOfFormat1(cursor.source), cursor.history
    if state['outline'] == old.outline():
        state['outline'] = cursor.kind.outline()

    def converted(saved: Checkpoint) -> Checkpoint:
        old.rewind(saved)
        lost = {path: saved[path] for path in old.unplaced() if path in saved}  # a resume says so
        return {**lost, **history.capture()}

    if 'position' not in state:
        state['history'] = converted(state['history'])
        return
    cursor.set_epoch(state['passes'] - 1, only_samplers=True)
    state['start']['history'] = converted(state['start']['history'])
    old.restore(state['mark']['generators'])
    state['mark'] = {**state['mark'], 'generators': history.generators()}


# Before 'must_refetch', a checkpoint held the next batch even if that lost its types there.


def load_cursor(
    cursor: Cursor, state: Checkpoint, tick: Callable[[Example], None], ends_pass: bool
) -> None:
    """Call `cursor.load_state_dict`, and give a stored batch its types back."""
    if ends_pass or not state.get('may_lack_types'):
        return cursor.load_state_dict(state, tick, ends_pass)
    template = END if cursor.replay_count(state) else _fetch_template(cursor, state)

    def note_template(example: Example) -> None:
        nonlocal template
        template = example
        tick(example)

    cursor.load_state_dict({**state, 'digest': None}, note_template)
    if template is END or can_store(template):
        return
    guessed: list[str] = []
    is_same = digest(template) == state['digest']
    cursor.pending = template if is_same else with_types_of(template, cursor.pending, guessed)
    cursor.must_refetch = True
    if guessed:
        warn_inexact(f'the checkpoint lacks the attribute {guessed[-1]!r} of the next batch')


def _fetch_template(cursor: Cursor, state: Checkpoint) -> Example:
    """Return a batch that shows the source's types: the pending one, or else a later one."""
    start = state['start']
    with _random.preserved():
        cursor.set_epoch(state['passes'] - 1, only_samplers=not start['epoch_is_set'])
        _random.set_state(start['random'])
        cursor.history.rewind(start['history'])
        template = next(cursor.kind.jump(state['position'], copy.deepcopy(state['mark'])), END)
        return next(cursor.kind.begin(), END) if template is END else template


def with_types_of(template: Example, stored: Example, guessed: list[str]) -> Example:
    """Return the values of `stored` in the types of `template`, a batch of the same source.

    Older checkpoints hold a dict subclass as a dict, and some NumPy scalars as Python's. They
    lack the attributes of such a subclass. These are copied from `template`, and their names
    are appended to `guessed`.
    """
    if isinstance(template, np.generic) and type(stored) is type(template.item()):
        return type(template)(stored)
    if isinstance(template, dict) and isinstance(stored, dict):
        items = {key: with_types_of(template.get(key), x, guessed) for key, x in stored.items()}
        result = copy.copy(template)
        result.clear()
        for key, item in items.items():
            result[key] = item
        attributes = getattr(result, '__dict__', {})
        attributes.update({key: items[key] for key in attributes.keys() & items.keys()})
        guessed += [name for name in attributes if name not in items]
        return result
    if type(template) is type(stored) and isinstance(stored, (list, tuple)) and template:
        # Batches differ in length, so the template's last entry stands for any further ones.
        last = len(template) - 1
        parts = [with_types_of(template[min(i, last)], x, guessed) for i, x in enumerate(stored)]
        return parts if isinstance(stored, list) else tuple.__new__(type(stored), parts)
    if type(template) is type(stored) and getattr(stored, '__dict__', None):
        if isinstance(stored, enum.Enum):
            return stored
        stored = copy.copy(stored)
        stored.__dict__.update(with_types_of(vars(template), vars(stored), guessed))
    return stored
