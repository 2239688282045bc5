"""Loading a file's weights into a module, with short errors that say what to give instead."""

import collections
import copy
import fnmatch
import re
import weakref
from collections.abc import Collection, Iterable, Mapping

import torch

from padertrainer import _console
from padertrainer._checks import listed, suggestion
from padertrainer._types import Checkpoint, PathLike, UserValue
from padertrainer.checkpoint import adapters, encoding, slim
from padertrainer.checkpoint.matching import Match, best_matches, shapes_differ
from padertrainer.checkpoint.weight_files import is_of_a_run
from padertrainer.checkpoint.weights import plain_key, renamed, set_weights

#: The modules into which a script has loaded a file.
_loaded: 'weakref.WeakSet[torch.nn.Module]' = weakref.WeakSet()


def has_loaded_weights(model: torch.nn.Module) -> bool:
    return any(module in _loaded for module in model.modules())


def as_evaluated(content: Checkpoint) -> Checkpoint:
    """Return a run's checkpoint with the weights that its validation has scored under 'model'."""
    if not (is_of_a_run(content) and 'averaged_model' in content):
        return content
    weights = copy.copy(content['model'])  # A copy keeps the layers' versions in `_metadata`.
    weights.update(content['averaged_model'])
    return {**content, 'model': weights}


def load_into(
    module: torch.nn.Module,
    content: Checkpoint,
    path: PathLike,
    in_file: str = 'model',
    strict: bool = True,
    ignore: Iterable[str] = (),
) -> set[str]:
    """Load `content` as `Module.load_checkpoint` describes, and return the keys that it skips."""
    content = slim.with_checksums(content)
    own = {plain_key(key): value for key, value in module.state_dict(keep_vars=True).items()}
    in_adapter_file = _adapter_keys(own)
    aliases = {**_keys_before_wrapping(own), **in_adapter_file}
    spellings = {**own, **{name: own[key] for name, key in aliases.items()}}
    match = Match(in_file, '')
    if in_file == 'model' and not _fits_as_model(content, own):
        match = _only_match(content, spellings, path)
    saved = renamed(
        _select(content, match.in_file, spellings),
        lambda key: plain_key(f'{match.submodule}.{key}'.strip('.')),
    )
    if any('.modules_to_save.' not in key for x, key in in_adapter_file.items() if x in saved):
        # An adapter's file leaves the base model as it is, but excuses nothing beside that model.
        root = _adapted_part(in_adapter_file, match.submodule)
        base = own.keys() - in_adapter_file.values() - {aliases.get(key, key) for key in saved}
        saved.update({key: own[key] for key in base if key.startswith(root)})
    saved = renamed(saved, lambda key: aliases.get(key, key))

    skipped = _ignored(ignore, own, saved)
    if not strict:
        misfits = [key for key in saved if shapes_differ(own.get(key), saved[key])]
        skipped = {**dict.fromkeys(misfits, 'another shape'), **skipped}
    for key in skipped:
        saved.pop(key, None)
    if not strict and saved.keys().isdisjoint(own) or (skipped and not saved):
        raise ValueError(
            f'Nothing at in_checkpoint_path={match.in_file!r} in {path} fits this module. '
            + (_advice(content, spellings, match) or 'Check in_checkpoint_path and ignore.')
        )
    checksums = {k: x for k, x in saved.items() if isinstance(x, slim.Checksum) and k in own}
    saved.update(slim.base_values(checksums, module, {}))
    by_tensor = {id(own[key]): saved[key] for key in saved if key in own}
    for key, value in own.items():
        if key in skipped:
            saved[key] = value
        elif id(value) in by_tensor and torch.is_tensor(value):  # a tied weight is stored once
            saved.setdefault(key, by_tensor[id(value)])

    # Only torch knows which keys are missing, as a layer may translate old names while it loads.
    try:
        result = set_weights(module, saved, strict)
    except RuntimeError as error:
        if not (differences := _differences(own, saved, error)):
            raise
        advice = _advice(content, spellings, match) or (
            'To load what fits, pass strict=False to load_checkpoint.'
        )
        raise RuntimeError(
            f'{path} does not fit {type(module).__name__}. {differences} {advice}'
            + _hint_at_renaming(module)
        ) from (error if len(str(error)) < 1000 else None)
    _loaded.add(module)
    if not strict:
        # An override of load_state_dict may return nothing.
        unmatched = result or (
            [k for k in own if k not in saved],
            [k for k in saved if k not in own],
        )
        for keys, reason in zip(unmatched, ('checkpoint', 'model'), strict=False):
            skipped.update({plain_key(key): f'not in the {reason}' for key in keys})
    if skipped:
        reasons = ', '.join(f'{key} ({reason})' for key, reason in skipped.items())
        is_renamed = {'not in the checkpoint', 'not in the model'} <= set(skipped.values())
        _console.say(f'Loaded {path} without {reasons}.{_hint_at_renaming(module) * is_renamed}')
    return set(skipped)


def _hint_at_renaming(module: torch.nn.Module) -> str:
    is_of_transformers = any(hasattr(part, 'save_pretrained') for part in module.modules())
    return ' If transformers renames these keys, use its from_pretrained.' * is_of_transformers


def _adapter_keys(own: Checkpoint) -> dict[str, str]:
    """Return the module's keys by the names that peft's file gives them."""
    names = adapters.names_in(own)
    name = min(names) if len(names) == 1 else 'default'
    keys = adapters.keys_in_file(own, name) if names else {}
    return {in_file: key for key, in_file in keys.items() if in_file not in own}


def _adapted_part(keys: Collection[str], submodule: str) -> str:
    """Return the prefix of the model that has the adapter with these `keys`."""
    roots = {''.join(key.partition('base_model.')[:2]) for key in keys}
    return roots.pop() if len(roots) == 1 else f'{submodule}.'.lstrip('.')


def _keys_before_wrapping(own: Checkpoint) -> dict[str, str]:
    """Return the keys of the layers that peft has wrapped, by their names in the base's file."""
    names = {key.replace('.base_layer.', '.'): key for key in own}
    return {name: key for name, key in names.items() if name not in own}


def _fits_as_model(content: Checkpoint, own: Checkpoint) -> bool:
    entry = content.get('model')
    keys = map(plain_key, map(str, entry)) if isinstance(entry, Mapping) else ()
    return is_of_a_run(content) or not own.keys().isdisjoint(keys)


def _only_match(content: Checkpoint, own: Checkpoint, path: PathLike) -> Match:
    matches = best_matches(content, own)
    if Match('model', '') in matches:  # it is what the default asks for
        return Match('model', '')
    if len(matches) != 1:
        raise ValueError(
            f'Several parts of {path} fit this module. {_how_to_load(matches)}'
            if matches
            else f'Nothing in {path} fits this module. The file has {_listed(content)}, and the '
            f'module has {_listed(own)}. Check the file, or give in_checkpoint_path.'
        )
    [match] = matches
    if match.submodule or match.in_file not in ('', *content):
        what = f'the part {match.in_file!r} of {path}' if match.in_file else path
        _console.say(f'Loading {what} into {match.submodule or "the module"}.')
    return match


def _select(state: UserValue, dotted: str, own: Checkpoint) -> Checkpoint:
    content = state
    for name in filter(None, dotted.split('.')):
        if isinstance(state.get(name), Mapping):
            state = state[name]
            continue
        prefix, keys = f'{name}.', {plain_key(str(key)): key for key in state}
        inner = {k.removeprefix(prefix): state[x] for k, x in keys.items() if k.startswith(prefix)}
        if not inner:
            names = list(dict.fromkeys(key.split('.')[0] for key in keys))
            hint = _how_to_load(best_matches(content, own)) or suggestion(name, names[:20])
            raise ValueError(f'in_checkpoint_path={dotted!r}: there is no {name!r}. {hint}')
        state = inner
    return encoding.decode(state)


def _ignored(patterns: Iterable[str], own: Checkpoint, saved: Checkpoint) -> dict[str, str]:
    """Return the keys that stay unchanged, each with the reason."""
    reasons = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        prefix = f'{pattern.rstrip(".")}.'
        keys = [
            key
            for key in {**own, **saved}
            if f'{key}.'.startswith(prefix) or fnmatch.fnmatchcase(key, pattern)
        ]
        if not keys:
            hint = suggestion(pattern, own, list_all=False)
            raise ValueError(f'ignore={pattern!r} matches no key. {hint}')
        reasons.update(dict.fromkeys(keys, 'ignored'))
    kept = {id(own[key]): key for key in reasons if key in own}
    for key, value in own.items():
        if id(value) in kept:
            reasons.setdefault(key, f'tied to {kept[id(value)]}')
    return reasons


def _listed(keys: Collection[str]) -> str:
    return listed((str(key)[:120] for key in keys), 3) or 'nothing'


def _differences(own: Checkpoint, saved: Checkpoint, error: RuntimeError) -> str:
    found = collections.defaultdict(list)
    named = set(map(plain_key, re.findall('"([^"]+)"', str(error))))
    for key in {**own, **saved}:
        if (key not in own or key not in saved) and key in named:
            found[f'Missing in the {"file" if key in own else "module"}'].append(key)
        elif shapes_differ(own.get(key), saved.get(key)):
            shapes = f'{list(saved[key].shape)} in the file, {list(own[key].shape)} here'
            found['Of another shape'].append(f'{key} ({shapes})')
    return ' '.join(f'{label}: {_listed(keys)}.' for label, keys in found.items())


def _advice(content: Checkpoint, own: Checkpoint, tried: Match) -> str:
    matches = best_matches(content, own)
    return '' if tried in matches else _how_to_load(matches)


def _how_to_load(matches: list[Match]) -> str:
    ways = [
        f'call pt.Module.load_checkpoint(model.get_submodule({submodule!r}), path, {in_file!r})'
        if submodule
        else f'pass in_checkpoint_path={in_file!r} to load_checkpoint'
        for in_file, submodule in matches[:3]
    ]
    return f'To load the part that fits, {", or ".join(ways)}.' if ways else ''
