"""Runs that both the released and the present package can do. They use only the public API."""

import contextlib
import dataclasses
import functools
import math
import os
import pickle
import signal
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch.optim import lr_scheduler

import padertrainer as pt
from padertrainer.train import hooks
from tests import sources
from tests.helpers import MODES, Net, WithClosure, every, examples, listing, load, make, on
from tests.ranks.launch import all_succeed

EVENTS = [
    'setup', 'on_load_checkpoint', 'on_train_start', 'pre_step', 'on_summary',
    'on_save_checkpoint', 'on_checkpoint_saved', 'on_rollback', 'on_evaluation_start',
    'on_evaluation_batch_start', 'on_evaluation_batch_end', 'on_evaluation_end',
    'on_train_epoch_start', 'on_train_batch_start', 'post_step', 'on_before_backward',
    'on_after_backward', 'on_train_batch_end', 'on_before_optimizer_step', 'on_before_zero_grad',
    'post_optimize', 'on_train_epoch_end', 'on_train_end', 'on_exception', 'close', 'teardown',
]  # fmt: skip
#: How the released code is stopped: by a lower stop trigger, or by SIGTERM.
WAYS = ['limit', 'signal']


@dataclasses.dataclass
class Setup:
    #: Gets `new`, which is `make` without its folder and stop. Returns the trainer and the data.
    build: Callable
    #: An event or a logged tag that proves that the feature was at work.
    shows: str = 'training/loss'
    #: The stop trigger of each call of `train`. Each call has a new trainer.
    limits: tuple = (12,)
    #: The iteration at which the released code is stopped.
    pause: int = 5
    ranks: int = 1
    parallel: str = 'ddp'
    #: Without a listening hook, the trainer may take shorter paths.
    records_events: bool = True
    #: Whether the run must stop before its last limit.
    ends_early: bool = False
    #: How far the numbers may be off, where the gradients are now summed in another order.
    tolerance: float = 0


SETUPS = {}


def setup(**options):
    def register(build):
        SETUPS[build.__name__] = Setup(build, **options)
        return build

    return register


class Troubled(Net):
    """Each argument lists the ids of the examples that cause this trouble."""

    def __init__(self, empty=(), nan=(), large=(), stopping=(), **options):
        super().__init__(**options)
        self.empty, self.nan, self.large, self.stopping = empty, nan, large, stopping

    def forward(self, example):
        if self.training and example['id'] in self.stopping:
            raise hooks.StopTraining
        if example['id'] in self.large and len(example['x']) > 1:
            raise torch.OutOfMemoryError('out of memory')
        return super().forward(example)

    def review(self, example, output):
        index, loss = example['id'], super().review(example, output)['loss']
        if index in self.empty:
            return None if index % 2 else {'loss': loss, 'weight': 0}
        return {
            'loss': loss * math.nan if index in self.nan else loss,
            'weight': len(output) * (1 + index % 3),
            'scalars': {'size': output.detach().float().abs().mean()},
        }


def halves(example):
    middle = len(example['x']) // 2
    spans = [slice(middle), slice(middle, None)]
    return [{**example, 'x': example['x'][rows], 'y': example['y'][rows]} for rows in spans]


class Splits(Troubled):
    def split_example(self, example):
        return halves(example)


class Erratic(Net):
    """Has two losses, and a validation score that rises and falls with the iteration."""

    gain, iteration = 1.0, 0

    def on_evaluation_start(self, trainer, name):
        self.iteration = trainer.iteration

    def review(self, example, output):
        fit = super().review(example, self.gain * output)['loss']
        scalars = {} if self.training else {'score': abs(self.iteration - 4)}
        return {'losses': {'fit': fit, 'size': output.abs().mean()}, 'scalars': scalars}


class TwoSteps(Net):
    def manual_step(self, trainer, example):
        losses = {}
        for name in ('first', 'last'):
            trainer.backward(loss := self.review(example, self(example))['loss'])
            trainer.apply_gradients(name)
            losses[name] = loss.detach()
        return {'scalars': losses}


class Growing(pt.DataModule):
    reload_every_n_epochs = 1

    def setup(self, trainer, stage):
        self.trainer = trainer

    def train_dataset(self):
        return examples(3 + self.trainer.epoch, 10 * self.trainer.epoch)

    def validation_dataset(self):
        return examples(2, 50)


def erratic(new, *arguments, **options):
    return new(Erratic, *arguments, loss_weights={'fit': 1, 'size': 0.1}, **options)


def freeze(layer):
    """Give it the same values with every seed and CPU, as a slim checkpoint's checksums demand."""
    for parameter in layer.requires_grad_(False).parameters():
        parameter.copy_((torch.arange(parameter.numel()) % 7 - 3).view_as(parameter) / 8)


def with_frozen_layer():
    model = Net(dropout=0)
    freeze(model.first)
    return model


def unfreeze_at(iteration):
    def unfreeze(trainer):
        if trainer.iteration == iteration:
            trainer.model.first.requires_grad_(True)

    return on(pre_step=unfreeze)


@setup()
def a_list(new):
    return new(), examples(7)


@setup(records_events=False)
def no_listener(new):
    return new(virtual_minibatch_size=2), examples(7)


@setup(shows='validation/loss')
def loader(new):
    trainer = new(keep_last=2)
    trainer.register_validation_hook(sources.own_loader())
    return trainer, sources.own_loader()


@setup()
def loader_with_workers(new):
    return new(virtual_minibatch_size=2), sources.own_loader(workers=1)


@setup(shows='validation/loss')
def data_loader(new):
    trainer = new()
    held_out = sources.loader(sources.private_noise(), shuffle=False)
    trainer.register_validation_hook(held_out, max_checkpoints=2)
    return trainer, sources.loader()


@setup(shows='validation/loss')
def data_module(new):
    trainer, module = new(checkpoint_trigger=(1, 'epoch')), Growing()
    trainer.register_validation_hook(module)
    return trainer, module


@setup()
def stateful_source_and_function_triggers(new):
    triggers = {'summary_trigger': lambda i, _: i % 2, 'checkpoint_trigger': lambda i, _: i % 3 < 1}
    return new(**triggers), sources.Stateful()


@setup()
def virtual_minibatches(new):
    optimizer = pt.optimizer.SGD(gradient_clipping=1, lr=0.05, momentum=0.9)
    return new(Net, optimizer, virtual_minibatch_size=3), examples(7)


@setup(shows='training/size')
def weighted_mean(new):
    return new(Troubled, virtual_minibatch_size=3, accumulation='mean'), examples(8)


@setup(shows='training/skipped_examples')
def empty_batches(new):
    model = functools.partial(Troubled, empty={1, 2, 3, 4})
    trainer = new(model, virtual_minibatch_size=2, accumulation='mean')
    trainer.register_validation_hook(examples(6))
    return trainer, examples(8)


@setup(shows='training/skipped_updates')
def skipped_nan(new):
    return new(lambda: Troubled(nan={4, 5}), max_skipped_updates=2), examples(7)


@setup(shows='training/skipped_updates')
def fp16(new):
    return new(precision='fp16', virtual_minibatch_size=2), examples(7)


@setup(shows='validation/loss')
def bf16(new):
    trainer = new(precision='bf16')
    trainer.register_validation_hook(examples(2))
    return trainer, examples(7)


@setup(shows='training/skipped_updates')
def out_of_memory_drop(new):
    model = functools.partial(Troubled, large={3})
    return new(model, max_skipped_updates=1, virtual_minibatch_size=2), examples(8)


@setup(shows='training/split_examples', records_events=False)
def splitting(new):
    """How often a pass is repeated is not promised, so there is no dropout and no event list."""
    model = functools.partial(Splits, large={1, 2, 7}, dropout=0, norm=False)
    trainer = new(model, virtual_minibatch_size=2, accumulation='mean')
    trainer.register_validation_hook(examples(3))
    return trainer, examples(8)


@setup(shows='training/last')
def manual_step_with_two_optimizers(new):
    optimizers = {'first': pt.optimizer.Adam(lr=0.01), 'last': pt.optimizer.SGD(lr=0.1)}
    return new(lambda: TwoSteps(norm=False), optimizers), examples(7)


@setup(shows='on_after_backward')
def manual_step_with_a_closure(new):
    pt.seed_everything(0)
    model = WithClosure(dropout=0, norm=False)
    return new(model, torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)), examples(7)


@setup(shows='on_rollback', pause=7)
def back_off(new):
    trainer = erratic(new, checkpoint_trigger=every(2))
    trainer.register_validation_hook(examples(2), 'score', n_back_off=2, back_off_patience=1)
    return trainer, sources.own_loader()


@setup(shows='on_rollback')
def rollback_hook_after_a_nan(new):
    trainer = new(lambda: Troubled(nan={7}), keep_last=1)
    trainer.register_hook(hooks.RollbackHook(lr_factor=0.5))
    return trainer, examples(40)


@setup(shows='on_rollback', limits=(30,), pause=22)
def rollback_hook_after_a_divergence(new):
    def ruin(trainer, example):
        if example['id'] == 20:
            trainer.model.last.bias.data += 100

    trainer = new(keep_last=1)
    trainer.register_hook(hooks.RollbackHook(window=12, patience=4))
    trainer.register_hook(on(on_train_batch_start=ruin))
    return trainer, examples(60)


@setup(shows='on_rollback')
def roll_back_from_a_hook(new):
    """The run passes a regular checkpoint between its pause and the rollback to 'latest'."""

    def go_back(trainer, example):
        if target := {9: 'latest', 12: 'ckpt_4.pth'}.get(example['id']):
            trainer.roll_back(target, 0.5)

    trainer = new()
    trainer.register_hook(on(on_train_batch_end=go_back))
    return trainer, examples(40)


@setup(shows='on_checkpoint_saved')
def saves_from_hooks(new):
    trainer = new(checkpoint_trigger=every(100))
    trainer.register_hook(
        on(
            pre_step=lambda t: t.iteration in (2, 5) and t.save_checkpoint(),
            post_optimize=lambda t, _: t.iteration == 8 and t.save_checkpoint(),
        )
    )
    return trainer, sources.loader()


@setup(shows='validation/score', limits=(30,), pause=7, ends_early=True)
def early_stopping(new):
    trainer = erratic(new, checkpoint_trigger=every(2))
    trainer.register_validation_hook(examples(2), 'score', early_stopping_patience=2)
    return trainer, examples(7)


@setup(shows='on_load_checkpoint', limits=(6, 13), pause=9)
def final_validation_and_extension(new):
    trainer = new()
    trainer.register_validation_hook(sources.loader(dict, shuffle=False), max_checkpoints=2)
    return trainer, examples(7)


@setup()
def slim_checkpoints_and_unfreezing(new):
    trainer = new(with_frozen_layer, save_frozen=False)
    trainer.register_hook(unfreeze_at(7))
    return trainer, examples(7)


@setup(shows='validation/loss')
def averaging(new):
    trainer = new()
    trainer.register_hook(hooks.WeightAveragingHook(0.5))
    trainer.register_validation_hook(examples(2))
    return trainer, examples(7)


@setup()
def scheduler(new):
    trainer = new()
    cycle = lr_scheduler.OneCycleLR(trainer.optimizer.optimizer, 0.05, total_steps=20)
    trainer.register_hook(hooks.LRSchedulerHook(cycle, every(1)))
    return trainer, examples(7)


@setup(shows='validation/score')
def plateau_and_annealing(new):
    trainer, points = erratic(new, checkpoint_trigger=every(2)), [(2, 2), (9, 0.5)]
    trainer.register_validation_hook(examples(2), 'score')
    plateau = lr_scheduler.ReduceLROnPlateau(trainer.optimizer.optimizer, factor=0.5, patience=0)
    trainer.register_hook(
        [
            hooks.LRSchedulerHook(plateau),
            hooks.LossWeightAnnealingHook(every(3), points, 'iteration', 'size'),
            hooks.ModelAttributeAnnealingHook((1, 'epoch'), points, 'iteration', 'gain'),
        ]
    )
    return trainer, examples(7)


@setup(ends_early=True)
def stop_from_the_model(new):
    return new(lambda: Troubled(stopping={15}), virtual_minibatch_size=2), examples(40)


@setup(ends_early=True)
def stop_from_the_data(new):
    def read(item):
        if item['id'] == 15:
            raise hooks.StopTraining
        return item

    data = torch.utils.data.DataLoader(sources.Items(read, 40), batch_size=None)
    return new(virtual_minibatch_size=2), data


@setup(shows='on_rollback', ranks=2, pause=7)
def two_ranks_with_a_back_off(new):
    trainer = erratic(new, checkpoint_trigger=every(2))
    held_out = pt.data.Loader(examples(3))
    trainer.register_validation_hook(held_out, 'score', n_back_off=1, back_off_patience=1)
    return trainer, sources.own_loader()


@setup(ranks=2, records_events=False)
def two_ranks_without_a_listener(new):
    return new(virtual_minibatch_size=2), pt.data.shard(examples(10))


@setup(shows='training/skipped_updates', ranks=3, tolerance=1e-4)
def three_ranks_with_empty_batches_and_a_nan(new):
    model = functools.partial(Troubled, empty={1, 2, 9}, nan={7})
    trainer = new(model, virtual_minibatch_size=2, accumulation='mean', max_skipped_updates=1)
    return trainer, pt.data.shard(examples(16))


@setup(shows='validation/loss', ranks=2, parallel='fsdp')
def two_fsdp_ranks(new):
    trainer = new(Troubled, pt.optimizer.Adam(gradient_clipping=1, lr=0.01), accumulation='mean')
    trainer.register_hook(hooks.WeightAveragingHook(0.5))
    trainer.register_validation_hook(pt.data.Loader(examples(3)))
    return trainer, sources.own_loader()


class Layers(Net):
    def __init__(self):
        super().__init__(width=40)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(40, 40) for _ in range(2))

    def forward(self, example):
        return self.last(self.blocks[1](self.blocks[0](self.first(example['x'])).tanh()))


@setup(ranks=2, parallel='fsdp', tolerance=0.02)
def fsdp_that_accumulates_in_bf16(new):
    return new(Layers, precision='bf16', virtual_minibatch_size=3), pt.data.Loader(examples(24))


def plain(value):
    """Return builtin values that are equal only if the bits are. NaN equals NaN."""
    if hasattr(value, 'full_tensor'):
        value = value.full_tensor()
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return str(value.dtype), plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return repr(value) if isinstance(value, float) else value


def recorder(events):
    def record(event, trainer, *arguments):
        detail = int(arguments[0]['id']) if event.endswith('batch_start') else None
        if event == 'on_checkpoint_saved':
            detail = arguments[0].name
        elif event in ('on_rollback', 'on_evaluation_end'):
            detail = plain(arguments)
        elif event == 'post_optimize':
            detail = plain(rates(trainer))
        events.append((event, trainer.iteration, trainer.epoch, trainer.stage, detail))

    return on(**{event: functools.partial(record, event) for event in EVENTS})


def rates(trainer):
    optimizer = trainer.optimizer
    wrappers = optimizer.values() if isinstance(optimizer, dict) else [optimizer]
    return [group['lr'] for x in wrappers if x for group in x.optimizer.param_groups]


def train(setup, folder, limits, signal_at=None, seed=0):
    """Train to each of the `limits`, and return what this rank has seen and reached."""

    def send(trainer, summary):
        if trainer.iteration + 1 == signal_at:
            os.kill(os.getpid(), signal.SIGTERM)

    events = []
    for limit in limits:
        options = {'summary_trigger': every(3), 'checkpoint_trigger': every(4), 'seed': seed}
        new = functools.partial(make, folder, stop=limit, parallel=setup.parallel, **options)
        trainer, data = setup.build(new)
        if trainer.rank and setup.parallel == 'ddp':  # else only a new run would get its own seed
            pt.seed_everything(seed + trainer.rank)
        if setup.records_events:
            trainer.register_hook(recorder(events))
        if signal_at:
            trainer.register_hook(on(post_optimize=send))
        with warnings.catch_warnings(), contextlib.suppress(pt.TrainingInterrupted):
            warnings.filterwarnings('error', '.*not exact')
            warnings.filterwarnings('ignore', '.*left over from the loss')  # `TwoSteps` does that
            trainer.train(data, resume='auto', progress_bar=False, device='cpu')
    return {
        'events': events,
        'counters': (trainer.iteration, trainer.epoch),
        'weights': plain(trainer.model.state_dict()),
        'rates': plain(rates(trainer)),
    }


def final_file(folder):
    checkpoint = load(folder)
    keys = ('model', 'optimizer', 'averaged_model', 'iteration', 'epoch')
    return {key: plain(checkpoint.get(key)) for key in keys}


def files(folder):
    """The names in `checkpoints/`, each with the name of the file that it leads to."""
    return {name: Path(folder, 'checkpoints', name).resolve().name for name in listing(folder)}


def on_each_rank(ranks, function):
    return [function()] if ranks == 1 else all_succeed(ranks, lambda rank: function())


def run_all(folder):
    """For each setup, leave a whole run, what its ranks saw, and a stopped run for each way."""

    def run(setup, place):
        earlier = setup.limits[:-1]
        stopped = [
            train(setup, place / 'limit', [*earlier, setup.pause]),
            train(setup, place / 'signal', setup.limits, signal_at=setup.pause),
        ]
        assert [result['counters'][0] for result in stopped] == [setup.pause] * 2, place
        return train(setup, place / 'whole', setup.limits)

    for name, setup in SETUPS.items():
        if setup.parallel in MODES:
            place = Path(folder, name)
            results = on_each_rank(setup.ranks, functools.partial(run, setup, place))
            (place / 'results.pickle').write_bytes(pickle.dumps(results))
