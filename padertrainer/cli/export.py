"""`padertrainer export`: a run's weights as a plain file."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from padertrainer._checks import suggestion
from padertrainer._secrets import printable
from padertrainer._types import Checkpoint
from padertrainer.checkpoint import adapters, choosing, files, mean, slim, vocabulary, weight_files
from padertrainer.checkpoint.weight_formats import format_of
from padertrainer.checkpoint.weights import plain_key


def _choose(folder: Path, which: str | None) -> list[Path]:
    if which is None or choosing.is_choice(which):
        return choosing.choose(folder, which, '--checkpoint ')
    for path in (folder / which, Path(which).expanduser()):
        if path.is_file():
            return [path]
    raise ValueError(f'--checkpoint {which} is no file. Give best, latest, average or a path.')


def _header(path: Path) -> Checkpoint:
    header = {}
    if format_of(path) == 'torch':
        files.verify(path)
        header = files.peek(path)
    if not (isinstance(header, dict) and isinstance(header.get('model'), dict)):
        raise ValueError(f"{path} is no checkpoint of a run: the entry ['model'] is missing.")
    return header


def _states(paths: list[Path], headers: list[Checkpoint]) -> Iterator[Checkpoint]:
    """Yield each file's validated weights.

    A slim file lacks its frozen parameters. Those that another of the files has trained are filled
    in with their initial values, so that all files have the same keys.
    """
    slim_files = [header for header in headers if 'frozen' in header]
    bases = {name: x for file in slim_files for name, x in file['frozen']['bases'].items()}
    stored = {name for file in slim_files for name in file['model']}
    for checkpoint in map(weight_files.read, paths):
        state = {**checkpoint['model'], **checkpoint.get('averaged_model', {})}
        state.update({k: bases[k] for k in slim.left_out(checkpoint).keys() & stored & set(bases)})
        yield {plain_key(key): value for key, value in state.items()}


def _inside(state: Checkpoint, module: str) -> Checkpoint:
    prefix = f'{module}.'
    return {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}


def _submodule(state: Checkpoint, module: str) -> Checkpoint:
    if not (inner := _inside(state, module)):
        depth = module.count('.') + 1
        names = dict.fromkeys('.'.join(key.split('.')[:-1][:depth]) for key in state)
        hint = suggestion(module, list(filter(None, names))[:20])
        raise ValueError(f'--module {module}: the model has no such submodule with weights. {hint}')
    return inner


def _as_adapter(state: Checkpoint, trained: Collection[str], folder: Path) -> Checkpoint:
    """Return what peft's file holds, and the statistics that norm layers have gathered."""
    names = adapters.names_in(state)
    if len(names) != 1:
        raise ValueError(
            f'--module needs one adapter that wraps layers, such as LoRA, not {sorted(names)}. '
            "Load the checkpoint into your model, and call peft's save_pretrained."
        )
    keys = adapters.keys_in_file(state, names.pop())
    statistics = re.compile(r'(?!.*\.original_module\.).*\.running_(mean|var)')
    of_base = {*trained, *vocabulary.needed_keys(state, folder / 'adapter_config.json')}
    keys.update({k: k for k in state if k not in keys and (k in of_base or statistics.match(k))})
    # An adapter that was injected into a plain model lacks the prefix of a PeftModel.
    prefix = '' if _is_peft_model(state) else adapters.PREFIX
    return {prefix + name: state[key] for key, name in keys.items()}


def _is_peft_model(state: Checkpoint) -> bool:
    is_wrapped = all(key.startswith('base_model.') for key in state)
    return is_wrapped and bool(adapters.names_in(state))


def export(run: Path, output: Path, which: str | None, module: str | None = None) -> None:
    folder, output = run.expanduser() / 'checkpoints', output.expanduser()
    if output.suffix not in weight_files.SUFFIXES:
        raise ValueError(
            f'{output} has no known format. End its name in one of {weight_files.SUFFIXES}.'
        )
    if not folder.is_dir():
        raise ValueError(f'{run} holds no checkpoints/. Give the storage_dir of a run.')
    paths, notes = _choose(folder, which), []
    if output.parent.resolve() == folder.resolve() or output.resolve() == paths[0].resolve():
        raise ValueError(f'{output} could replace a checkpoint. Give a path outside {folder}.')
    headers = list(map(_header, paths))
    if any('averaged_model' in header for header in headers):
        notes.append(
            'These are the running averages of the weights, which the run used for validation.'
        )
    state = mean.mean(_states(paths, headers))
    for key, checksum in slim.left_out(headers[0]).items():
        state.setdefault(key, slim.Checksum(checksum))
    if module is not None:
        module = plain_key(module).strip('.')
        state = _submodule(state, module)
        if output.stem == 'adapter_model' or _is_peft_model(state):
            trained = [k for x in headers for k in x.get('training', {}).get('trainable', ())]
            inside = _inside(dict.fromkeys(map(plain_key, trained)), module)
            state = _as_adapter(state, inside, output.parent)
            notes.append('This is the adapter alone. peft loads it beside its adapter_config.json.')
    frozen = [key for key, value in state.items() if isinstance(value, slim.Checksum)]
    if frozen:
        notes.append(
            f'The run was saved with save_frozen=False, so {len(frozen)} frozen parameters are not '
            'in the file. Load it into the model that the run started from, with load_checkpoint, '
            'or with load_state_dict and strict=False.'
        )
    if others := [k for k, x in state.items() if not isinstance(x, (torch.Tensor, slim.Checksum))]:
        notes.append(f'Left out, as they are no tensors: {", ".join(others)}.')
    state = {key: value for key, value in state.items() if key not in others}
    weight_files.write(state, output)
    source = ('the mean of ' if len(paths) > 1 else '') + ', '.join(path.name for path in paths)
    for line in (f'Wrote {output}: {len(state) - len(frozen)} tensors from {source}.', *notes):
        print(printable(line))
