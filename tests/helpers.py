import contextlib
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import padertrainer as pt
from padertrainer.train import hooks
from tests import warm

ROOT = Path(__file__).parent.parent
#: The values of `parallel` that this torch allows.
MODES = ['ddp', 'fsdp'] if torch.__version__ >= '2.13' else ['ddp']


class Net(pt.Model):
    """Regression on `examples`, with dropout and BatchNorm to make faults show."""

    def __init__(self, dropout=0.3, norm=True, width=6):
        super().__init__()
        self.first = nn.Linear(3, width)
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.last = nn.Linear(width, 1)

    def forward(self, example):
        return self.last(self.dropout(self.norm(self.first(example['x']).tanh())))

    def review(self, example, output):
        return {'loss': (output - example['y']).square().mean()}


class Scored(Net):
    """Its validations give the metric 'score' from a list, one value each."""

    def __init__(self, scores, key='score'):
        super().__init__()
        self.scores, self.key = iter(scores), key

    def modify_summary(self, summary):
        if not self.training:
            summary['scalars'][self.key] = next(self.scores)
        return super().modify_summary(summary)


class WithClosure(Net):
    def manual_step(self, trainer, example):
        def closure():
            trainer.backward(loss := self.review(example, self(example))['loss'])
            return loss

        trainer.apply_gradients(closure=closure)


def example(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(4, 3)).astype(np.float32)
    return {'id': index, 'x': x, 'y': x.sum(axis=1, keepdims=True)}


def examples(count, start=0):
    return [example(index) for index in range(start, start + count)]


def every(n):
    return (n, 'iteration')


def make(folder, model=Net, optimizer=None, stop=4, seed=0, cls=pt.Trainer, **options):
    pt.seed_everything(seed)
    model = model if isinstance(model, nn.Module) else model()
    stop = every(stop) if isinstance(stop, int) else stop
    return cls(model, folder, optimizer or pt.optimizer.Adam(lr=0.01), stop_trigger=stop, **options)


def on(priority=hooks.Priority.DEFAULT, **events):
    """A hook from functions, each taking the trainer and the event's arguments."""
    methods = {name: staticmethod(function) for name, function in events.items()}
    return type('On', (hooks.Hook,), {'priority': priority, **methods})()


def stop_at(iteration, event='pre_step'):
    def stop(trainer, *args):
        if trainer.iteration == iteration:
            raise hooks.StopTraining

    return on(**{event: stop})


class Unsized:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def rate(trainer):
    return trainer.optimizer.optimizer.param_groups[0]['lr']


def listing(folder):
    folder = Path(folder, 'checkpoints')
    return sorted(os.listdir(folder)) if folder.exists() else []


def link(folder, name='latest'):
    return os.readlink(Path(folder, 'checkpoints', f'ckpt_{name}.pth'))


def load(folder, name='latest'):
    return torch.load(Path(folder, 'checkpoints', f'ckpt_{name}.pth'))


def weights(trainer):
    return {key: value.to('cpu', copy=True) for key, value in trainer.model.state_dict().items()}


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def curves(folder):
    """The scalars as TensorBoard's own reader gives them: {tag: [(step, value)]}."""
    from tensorboard.util.tensor_util import make_ndarray

    reader = tensorboard(folder)
    return {
        tag: [(e.step, float(make_ndarray(e.tensor_proto))) for e in reader.Tensors(tag)]
        for tag in reader.Tags()['tensors']
        if reader.SummaryMetadata(tag).plugin_data.plugin_name == 'scalars'
    }


def tensorboard(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

    with contextlib.suppress(ImportError):  # TensorBoard's own checksum is a loop in Python
        from crc32c import crc32c

        pywrap_tensorflow.crc32c = crc32c
    sizes = {'scalars': 0}
    return EventAccumulator(str(folder), tensor_size_guidance=sizes).Reload()


@contextlib.contextmanager
def oracle():
    """padertorch, with the setting that it needs to load its own checkpoints."""
    with (
        warnings.catch_warnings(),
        mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD='1'),
    ):
        warnings.simplefilter('ignore')
        import padertorch

        yield padertorch


def python(*arguments, status=0, fresh=False, **options):
    """Run a command in a process that has imported torch, or if `fresh`, nothing at all."""
    options.setdefault('env', {**os.environ, 'PYTHONPATH': str(ROOT)})
    command = [sys.executable if fresh else warm.executable(), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    assert status in (None, result.returncode), (
        f'{result.returncode}: {result.stdout}{result.stderr}'
    )
    return result


def script(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def forked(function, *arguments):
    """Run `function` in a real child process, without the cost of importing torch again."""
    import traceback

    import torch._dynamo  # noqa: F401 (or each child imports it for its optimizer)

    pid = os.fork()
    if pid == 0:
        status = 0
        try:
            os.setpgid(0, 0)
            function(*arguments)
        except SystemExit as stop:
            status = stop.code
        except KeyboardInterrupt:
            status = 130
        except BaseException:
            traceback.print_exc()
            status = 1
        os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
