"""`padertrainer export`: a run's weights as a plain file."""

from collections.abc import Iterator
from pathlib import Path

import torch

from padertrainer._types import Checkpoint
from padertrainer.checkpoint import files, mean, slim
from padertrainer.checkpoint.store import Store
from padertrainer.checkpoint.weights import plain_key
from padertrainer.cli.folder import printable

_SUFFIXES = ('.safetensors', '.pth', '.pt')


def _choose(folder: Path, which: str | None) -> list[Path]:
    if which in (None, 'best', 'average'):
        if ranked := mean.ranked_files(folder):
            return ranked if which == 'average' else ranked[:1]
        if which is not None:
            raise ValueError(
                f'--checkpoint {which} needs a run that has validated. Give --checkpoint latest.'
            )
    if which is None or which == 'latest':
        return [Store(folder).newest('meta')[0]]
    for path in (folder / which, Path(which).expanduser()):
        if path.is_file():
            return [path]
    raise ValueError(f'--checkpoint {which} is no file. Give best, latest, average or a path.')


def _states(paths: list[Path], notes: dict[str, None]) -> Iterator[Checkpoint]:
    """Yield each file's validated weights.

    A slim file lacks its frozen parameters. Those that another of the files has trained are filled
    in with their initial values, so that all files have the same keys.
    """
    slim_files = [x for x in map(files.peek, paths) if isinstance(x, dict) and 'frozen' in x]
    bases = {name: x for file in slim_files for name, x in file['frozen']['bases'].items()}
    stored = {name for file in slim_files for name in file['model']}
    for path in paths:
        checkpoint = files.load(path)
        if not (isinstance(checkpoint, dict) and isinstance(checkpoint.get('model'), dict)):
            raise ValueError(f"{path} is no checkpoint of a run: the entry ['model'] is missing.")
        if 'averaged_model' in checkpoint:
            notes[
                'These are the running averages of the weights, which the run used for validation.'
            ] = None
        state = {**checkpoint['model'], **checkpoint.get('averaged_model', {})}
        state.update({k: bases[k] for k in slim.left_out(checkpoint).keys() & stored & set(bases)})
        if count := len(slim.left_out(checkpoint).keys() - state.keys()):
            notes[
                f'The run was saved with save_frozen=False, so {count} frozen parameters are not '
                'in the file. Load it with strict=False into the model that the run started from.'
            ] = None
        yield {plain_key(key): value for key, value in state.items()}


def export(run: Path, output: Path, which: str | None) -> None:
    folder, output = run.expanduser() / 'checkpoints', output.expanduser()
    if output.suffix not in _SUFFIXES:
        raise ValueError(f'{output} has no known format. End its name in one of {_SUFFIXES}.')
    if not folder.is_dir():
        raise ValueError(f'{run} holds no checkpoints/. Give the storage_dir of a run.')
    paths = _choose(folder, which)
    notes: dict[str, None] = {}
    if output.parent.resolve() == folder.resolve() or output.resolve() == paths[0].resolve():
        raise ValueError(f'{output} could replace a checkpoint. Give a path outside {folder}.')
    state = mean.mean(_states(paths, notes))
    if others := [key for key, value in state.items() if not torch.is_tensor(value)]:
        notes[f'Left out, as they are no tensors: {", ".join(others)}.'] = None
    tensors = {key: value for key, value in state.items() if key not in others}
    if output.suffix == '.safetensors':
        _write_safetensors(tensors, output)
    else:
        files.write_whole(output, lambda file: torch.save(tensors, file))
    source = ('the mean of ' if len(paths) > 1 else '') + ', '.join(path.name for path in paths)
    for line in (f'Wrote {output}: {len(tensors)} tensors from {source}.', *notes):
        print(printable(line))


def _write_safetensors(tensors: dict[str, torch.Tensor], output: Path) -> None:
    try:
        from safetensors.torch import save
    except ImportError as error:
        raise ImportError('This format needs safetensors: pip install safetensors') from error
    seen = set()
    # safetensors holds only dense tensors that share no memory.
    for key, tensor in tensors.items():
        tensors[key] = tensor = tensor.to_dense().contiguous()
        if (memory := tensor.untyped_storage().data_ptr()) in seen:
            tensors[key] = tensor.clone()
        seen.add(memory)
    try:
        content = save(tensors, metadata={'format': 'pt'})
    except KeyError as error:
        raise ValueError(f'safetensors cannot hold {error}. Export to a .pth file.') from error
    files.write_whole(output, lambda file: file.write(content))
