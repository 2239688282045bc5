"""Random runs, interrupted at random, end as the uninterrupted ones do. Exceptions are counted.

In a third of them, the script is changed once.

A longer search: python -m tests.train.test_differential FIRST_SEED LAST_SEED
"""

import collections
import contextlib
import functools
import io
import itertools
import math
import os
import random
import signal
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import padertrainer as pt
from padertrainer.train import hooks
from padertrainer.train.trigger import IntervalTrigger
from tests import sources
from tests.helpers import every, examples, forked, link, listing, load, make, on
from tests.ranks.launch import all_succeed
from tests.released.setups import EVENTS, freeze, halves, plain, unfreeze_at
from tests.train.test_resume import SCHEDULES, Jumpy, register_schedule


def with_hidden_state():
    counter = itertools.count()
    return sources.loader(lambda item: sources.noisy(item, next(counter) / 100))


#: These may end elsewhere, if the resume has said so.
DOUBTFUL = {
    'hidden state': with_hidden_state,
    'threads': lambda: sources.pipeline().map(sources.augment).prefetch(2, 2),
    'persistent workers': lambda: sources.loader(num_workers=1, persistent_workers=True),
    'cycle': lambda: pt.data.take(itertools.cycle(examples(7)), 6),
}
SOURCES = {**sources.SOURCES, **DOUBTFUL}
HELD_OUT = {
    'list': lambda: examples(2),
    'Loader': sources.own_loader,
    'private noise': lambda: sources.loader(sources.private_noise()),
    'reshuffle': sources.SOURCES['reshuffle'],
}
TRIGGERS = [every(1), every(2), every(5), (1, 'epoch'), lambda iteration, _: iteration % 3 == 0]
#: The built-in hooks that no other part of a setup registers. Each gets the run's folder.
HOOKS = {
    'EmissionsTrackerHook': lambda _: hooks.EmissionsTrackerHook(every(5)),
    'EpochTimerHook': lambda _: hooks.EpochTimerHook(),
    'GradNormHook': lambda _: hooks.GradNormHook(every(2)),
    'GradientStatisticsHook': lambda _: hooks.GradientStatisticsHook(every(3)),
    'JsonlLoggerHook': lambda _: hooks.JsonlLoggerHook(),
    'MLflowHook': lambda folder: hooks.MLflowHook('search', folder.with_suffix('.mlruns').as_uri()),
    'MilestoneHook': lambda _: hooks.MilestoneHook(every(3)),
    'ProfilerHook': lambda _: hooks.ProfilerHook(start=2, updates=3),
    'ProgressBarHook': lambda _: hooks.ProgressBarHook(every(14)),
    'TensorReleaseHook': lambda _: hooks.TensorReleaseHook(every(6)),
    # Its service takes seconds to start, so only `test_tracking` runs that.
    'WandbHook': lambda _: hooks.WandbHook(mode='disabled'),
    'WatchdogHook': lambda _: hooks.WatchdogHook(),
    'WeightNormHook': lambda _: hooks.WeightNormHook(every(4)),
}
ENVIRONMENT = {
    'CODECARBON_COUNTRY_ISO_CODE': 'DEU',
    'MLFLOW_DISABLE_TELEMETRY': 'true',
    'WANDB_ERROR_REPORTING': 'false',
}
SEEDS = range(28)
#: The calls that are no events: two of the model's methods, and the reading of an example.
INNER_CALLS = ['forward', 'review', 'fetch']
#: The events that come once or twice in a run.
RARE_EVENTS = [
    'setup', 'on_load_checkpoint', 'on_train_start', 'on_rollback', 'on_train_end', 'close',
    'teardown',
]  # fmt: skip

WARNED = 'the resume warned of a doubtful source'
RACING = 'racing threads never repeat a run'
SHORT_UPDATE = 'a stop from the model or the data made a short update'
DRAWN_TWICE = 'a stop from review came after the forward pass had drawn random numbers'
TARGET_GONE = "a stop's file displaced the target of roll_back, which warned"
FILE_DISPLACED = "exact, but a stop's file displaced an older one"
UNINTERRUPTED = 'exact, but the run ended before any interruption'
#: The largest share of the seeds for which each reason may stand in for 'exact'.
LIMITS = {
    WARNED: 0.1,
    RACING: 0.02,
    SHORT_UPDATE: 0.05,
    DRAWN_TWICE: 0.02,
    TARGET_GONE: 0.03,
    FILE_DISPLACED: 0.05,
    UNINTERRUPTED: 0.1,
}


class Interrupted(Exception):
    pass


def interrupt(way):
    if way in ('signal', 'kill'):
        os.kill(os.getpid(), signal.SIGTERM if way == 'signal' else signal.SIGKILL)
    else:
        raise hooks.StopTraining if way == 'stop' else Interrupted


class Model(Jumpy):
    """The examples in `empty` do not count, and those in `large` run out of memory until split."""

    is_spoiled = False

    def __init__(self, features, called):
        super().__init__()
        self.empty, self.large = features.get('empty', ()), features.get('large', ())
        self.called = called
        if 'unfreeze_at' in features:
            freeze(self.first)

    def forward(self, example):
        self.called('forward')
        output = super().forward(example)
        if int(example['id']) in self.large and len(output) > 2:
            raise torch.OutOfMemoryError('out of memory')
        return output

    def review(self, example, output):
        self.called('review', self.training)
        index = int(example['id'])
        review = super().review(example, output * math.nan if self.is_spoiled else output)
        if index in self.empty:
            return None if index % 2 else {**review, 'weight': 0}
        return {**review, 'weight': len(output) * (1 + index % 3)}

    def split_example(self, example):
        return halves(example)


class Troubles(hooks.Hook):
    """Spoils examples with NaN and asks for a rollback, on the last rank.

    It does each only until a rollback has followed, or the run would never get past them.
    """

    def __init__(self, features):
        self.nan_at, self.roll_back_at = features.get('nan_at', ()), features.get('roll_back_at')
        self.furthest = self.survived = -1

    def is_due(self, trainer):
        return trainer.iteration > self.survived and trainer.rank == trainer.world_size - 1

    def on_train_batch_start(self, trainer, example):
        self.furthest = max(self.furthest, trainer.iteration)
        trainer.model.is_spoiled = trainer.iteration in self.nan_at and self.is_due(trainer)

    def on_evaluation_start(self, trainer, name):
        trainer.model.is_spoiled = False

    def post_optimize(self, trainer, summary):
        if trainer.iteration == self.roll_back_at and self.is_due(trainer):
            trainer.roll_back('latest', 0.5)

    def on_rollback(self, trainer, lr_factor):
        self.survived = self.furthest

    def state_dict(self):
        return [self.furthest, self.survived]

    def load_state_dict(self, state):
        """A resume takes the saved values, and a rollback keeps the present ones."""
        self.furthest, self.survived = max(self.furthest, state[0]), max(self.survived, state[1])


class Nudge(hooks.Hook):
    """Changes a weight on a trigger that is not in the attribute `trigger`."""

    def __init__(self, period):
        self.every = IntervalTrigger(period, 'iteration')

    def pre_step(self, trainer):
        if self.every(trainer.iteration, trainer.epoch):
            trainer.model.last.bias.data += 0.01


def draw(seed):
    rng = random.Random(seed)
    pick = rng.choice
    setup = {
        'source': pick(list(SOURCES)),
        'schedule': pick(SCHEDULES),
        'averaging': pick([False, True]),
        'validation': pick([None, *HELD_OUT]),
        'ranking': {
            'trigger': pick(TRIGGERS),
            'max_checkpoints': pick([1, 2, None]),
            'n_back_off': pick([0, 2]),
            'back_off_patience': 1,
            'early_stopping_patience': pick([None, 3]),
        },
        'options': {
            'stop': pick([11, 14]),
            'virtual_minibatch_size': pick([1, 1, 2, 4]),
            'accumulation': pick(['sum', 'mean']),
            'summary_trigger': pick(TRIGGERS),
            'checkpoint_trigger': pick(TRIGGERS),
            'keep_last': pick([None, 2]),
            'max_skipped_updates': pick([0, 0, 1, 2]),
            'save_frozen': pick([False, True]),
        },
        'ranks': 2 if seed % 4 == 3 else 1,
    }
    if setup['ranks'] > 1 or rng.random() < 0.2:
        setup['source'] = pick(['Loader', 'Loader with private noise', 'Loader by length'])
    if setup['ranks'] > 1 and setup['validation']:
        setup['validation'] = 'Loader'
    setup['features'] = draw_features(rng, setup['options']['max_skipped_updates'])
    if 'large' in setup['features']:
        setup['options']['accumulation'] = 'mean'  # splitting needs it
    setup['interruptions'] = [draw_interruption(rng, setup) for _ in range(rng.randint(1, 3))]
    # A save shortly before a rollback could become its target. Chance alone seldom gives that.
    features = setup['features']
    if ('roll_back_at' in features or 'RollbackHook' in features) and rng.random() < 0.6:
        trouble = features.get('roll_back_at') or features['nan_at'][-1]
        updates = max(1, trouble - rng.randint(0, 2))
        setup['interruptions'][0] = (pick(['signal', 'stop']), 'post_optimize', updates, 0)
        setup['options']['checkpoint_trigger'] = pick([every(5), lambda i, _: i % 5 == 0])
    # Each hook has its turn, on one and on two ranks, and milestones come often.
    names = {list(HOOKS)[seed % len(HOOKS)], pick([*HOOKS, *['MilestoneHook'] * 6])}
    setup['hooks'] = sorted(names)
    return {**setup, 'before': draw_earlier_script(rng, setup)} if seed % 3 == 1 else setup


def draw_earlier_script(rng, setup):
    """Return the setup of the first updates, after which the script is changed to `setup`."""
    options = {**setup['options'], 'stop': rng.randint(3, 7)}
    edits = [
        {'optimizer': {'lr': 0.03}},
        {'optimizer': {'weight_decay': 0.1}},
        {'schedule': rng.choice(SCHEDULES)},
        {'size': 0.5},
        {'validation': setup['validation'] and 'list'},
        {'options': {**options, 'virtual_minibatch_size': 3, 'checkpoint_trigger': every(2)}},
    ]
    earlier = {**setup, 'options': options, 'interruptions': [draw_interruption(rng, setup)]}
    for edit in rng.sample(edits, 2):
        earlier.update(edit)
    return earlier


def draw_features(rng, max_skipped_updates):
    features = {
        'empty': rng.sample(range(1, 6), 2),
        'large': rng.sample(range(6), 2),
        'unfreeze_at': rng.randint(1, 9),
        'roll_back_at': rng.randint(2, 9),
        'RollbackHook': True,
        'second trigger': rng.randint(2, 4),
    }
    features = {name: value for name, value in features.items() if rng.random() < 0.3}
    # The run can skip so many updates in a row. One more is for the RollbackHook.
    first, count = rng.randint(2, 8), max_skipped_updates + ('RollbackHook' in features)
    return {**features, 'nan_at': range(first, first + count)}


def draw_interruption(rng, setup):
    """Return the way, the call, which of those calls it is, and the rank."""
    ranks, frequent = setup['ranks'], [event for event in EVENTS if event not in RARE_EVENTS]
    if not setup['validation']:
        frequent = [event for event in frequent if 'evaluation' not in event]
    call = rng.choice(rng.choices([frequent, INNER_CALLS, RARE_EVENTS], [13, 5, 2])[0])
    ways = ['signal', 'kill', 'exception', 'stop']
    if ranks > 1 and call in INNER_CALLS:
        ways.remove('stop')  # only in one process may the model and the data ask for one
    number = 1 if call in RARE_EVENTS else rng.randint(1, 3 if 'epoch' in call else 9)
    return rng.choice(ways), call, number, rng.randrange(ranks)


def note(folder, message, *args):
    """Append to a file, which outlasts a kill."""
    with open(folder.with_suffix('.notes'), 'a') as file:
        print(message, file=file)


def notes(folder):
    path = folder.with_suffix('.notes')
    return path.read_text() if path.exists() else ''


class Interrupter:
    """Counts the calls of one run, and interrupts the one that was drawn."""

    def __init__(self, folder, way=None, call=None, number=0, rank=0):
        self.folder, self.way, self.call, self.number = folder, way, call, number
        self.is_my_rank, self.pid = rank == int(os.environ.get('RANK', 0)), os.getpid()
        self.calls, self.finished, self.has_stopped_an_example = 0, set(), False

    def called(self, call, *args):
        in_worker = os.getpid() != self.pid or threading.current_thread().name != 'MainThread'
        if call != self.call or in_worker or not self.is_my_rank:
            return
        self.calls += 1
        if self.calls == (1 if call == 'on_exception' else self.number):
            note(self.folder, f'interrupted by a {self.way}')
            self.has_stopped_an_example = self.way == 'stop' and call in INNER_CALLS
            if self.way == 'stop' and call == 'review' and args[0]:
                note(self.folder, DRAWN_TWICE)
            interrupt(self.way)

    def hooks(self):
        def cause_on_exception(trainer, summary):
            if trainer.iteration == self.number and self.is_my_rank:
                interrupt('signal')

        def note_a_short_update(trainer, summary):
            if self.has_stopped_an_example and len(self.finished) < trainer.virtual_minibatch_size:
                note(self.folder, SHORT_UPDATE)
            self.finished.clear()

        if self.call == 'on_exception':
            interrupting = functools.partial(self.called, self.call)
            return on(post_optimize=cause_on_exception, on_exception=interrupting)
        if self.call in EVENTS:
            return on(**{self.call: functools.partial(self.called, self.call)})
        if self.way == 'stop':
            return on(
                on_train_batch_end=lambda trainer, _: self.finished.add(trainer.example_index),
                post_optimize=note_a_short_update,
            )
        return on()

    def fetches(self):
        """Sources that compute anything call `example` or `noisy` for each item."""

        def counted(function):
            return lambda *args: self.called('fetch') or function(*args)

        functions = {name: counted(getattr(sources, name)) for name in ('example', 'noisy')}
        return mock.patch.multiple(sources, **functions)


@mock.patch.dict(os.environ, ENVIRONMENT)
def train(folder, setup, seed, interruption=()):
    features, interrupter = setup['features'], Interrupter(folder, *interruption)
    resumes = any(name[5] in '123456789' for name in listing(folder))
    trainer = make(
        folder,
        lambda: Model(features, interrupter.called),
        pt.optimizer.Adam(**{'lr': 0.01, **setup.get('optimizer', {})}),
        seed=seed if resumes else 0,  # a run that has saved no update starts again
        loss_weights={'fit': 1, 'size': setup.get('size', 0.1)},
        **setup['options'],
    )
    register_schedule(trainer, setup['schedule'])
    if setup['averaging']:
        trainer.register_hook(hooks.WeightAveragingHook(0.5))
    if setup['validation']:
        trainer.register_validation_hook(
            HELD_OUT[setup['validation']](), 'score', **setup['ranking']
        )
    if features.get('nan_at') or 'roll_back_at' in features:
        trainer.register_hook(Troubles(features))
    if 'RollbackHook' in features:
        trainer.register_hook(hooks.RollbackHook(lr_factor=0.5))
    if 'second trigger' in features:
        trainer.register_hook(Nudge(features['second trigger']))
    if 'unfreeze_at' in features:
        trainer.register_hook(unfreeze_at(features['unfreeze_at']))
    trainer.register_hook([HOOKS[name](folder) for name in setup['hooks']])
    if resumes:
        trainer.register_hook(on(on_train_batch_end=lambda *_: note(folder, 'resumed')))
    trainer.register_hook(interrupter.hooks())
    data = SOURCES[setup['source']]()
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter('always')
        warnings.showwarning = functools.partial(note, folder)
        with contextlib.suppress(Interrupted, pt.TrainingInterrupted), interrupter.fetches():
            trainer.train(data, resume='auto', progress_bar=False)


def launch(folder, setup, seed, interruption=()):
    """Train on all ranks. A rank that may be killed gets a process of its own."""

    def train_until_the_peer_is_lost():
        try:
            train(folder, setup, seed, interruption)
        except RuntimeError:
            is_peer = interruption[3] != int(os.environ['RANK'])
            if not (is_peer and notes(folder).count('interrupted by') > earlier):
                raise

    def one_rank(rank):
        assert forked(train_until_the_peer_is_lost) in statuses

    way, earlier = interruption and interruption[0], notes(folder).count('interrupted by')
    statuses = (0, -signal.SIGKILL) if way == 'kill' else (0,)
    if setup['ranks'] > 1 and way in ('kill', 'exception'):
        all_succeed(setup['ranks'], one_rank)
    elif setup['ranks'] > 1:
        all_succeed(setup['ranks'], lambda rank: train(folder, setup, seed, interruption))
    elif way == 'kill':
        assert forked(train, folder, setup, seed, interruption) in statuses
    else:
        train(folder, setup, seed, interruption)


def outcome(folder):
    final = load(folder)
    ranking = final['hooks'].get('BackOffValidationHook', {}).get('ckpt_ranking')
    return {
        'weights': plain([final['model'], final.get('averaged_model')]),
        'optimizer': plain(final['optimizer']['state']),
        'rates': [group['lr'] for group in final['optimizer']['param_groups']],
        'counters': (final['iteration'], final['epoch']),
        'ranking': ranking,
        'best': ranking and link(folder, 'best_score'),
    }


def check(setup):
    """Return 'exact' or one of the reasons in `LIMITS`. Raise if the runs differ without one."""
    with tempfile.TemporaryDirectory() as name:
        whole, parts = Path(name, 'whole'), Path(name, 'parts')
        stopped_at = set()
        for script in filter(None, (setup.get('before'), setup)):
            launch(whole, script, 0)
            for number, interruption in enumerate(script['interruptions']):
                launch(parts, script, number, interruption)
                if interruption[0] != 'kill' or interruption[1] == 'on_exception':
                    stopped_at |= {link(parts)} if 'ckpt_latest.pth' in listing(parts) else set()
            launch(parts, script, 9)
        expected, result, said = outcome(whole), outcome(parts), notes(parts)
        extra = set(listing(parts)) - set(listing(whole))
        missing = set(listing(whole)) - set(listing(parts))

    different = [key for key in expected if expected[key] != result[key]]
    # The file of a stop is one more. With `keep_last` it may take the place of an older one.
    may_displace = setup['options']['keep_last'] is not None and extra
    if extra - stopped_at or (missing and not may_displace):
        different.append(f'files (extra {sorted(extra)}, missing {sorted(missing)})')
    if 'not exact' in said:
        if setup['source'] in DOUBTFUL:
            return WARNED
        assert 'roll_back_at' in setup['features'] and 'interrupted by a stop' in said, said
        return TARGET_GONE
    if different and setup['source'] == 'threads' and 'resumed' not in said.splitlines():
        return RACING
    if different and SHORT_UPDATE in said:
        return SHORT_UPDATE
    if different and DRAWN_TWICE in said:
        return DRAWN_TWICE
    if different:
        raise AssertionError(f'These differ: {", ".join(different)}')
    if 'interrupted by' not in said:
        return UNINTERRUPTED
    return FILE_DISPLACED if missing else 'exact'


def search(seeds):
    """Print how the seeds have ended, and return the failures and the reasons that are too many."""
    counts, problems = collections.Counter(), []
    for seed in seeds:
        try:
            counts[check(draw(seed))] += 1
        except Exception as error:
            counts['failed'] += 1
            problems.append(f'Seed {seed}: {error!r}')
            print(f'{problems[-1]}\n    {draw(seed)}', flush=True)
    for reason in ('exact', *LIMITS, 'failed'):
        print(f'{counts[reason]:5} {reason}')
    for reason, share in LIMITS.items():
        if counts[reason] > (limit := math.ceil(share * len(seeds))):
            problems.append(f'{counts[reason]} seeds, of at most {limit}: {reason}')
    return problems


def test_interrupted_runs():
    problems = search(SEEDS)
    assert not problems, '\n'.join(problems)


def test_the_seeds_draw_each_built_in_hook():
    setups = list(map(draw, SEEDS))
    drawn = {name for setup in setups for name in (*setup['hooks'], *setup['features'])}
    for setup in setups:
        trainer = make('unused', loss_weights={'size': 0.1})
        register_schedule(trainer, setup['schedule'])
        trainer.register_hook([hooks.WeightAveragingHook()] * setup['averaging'])
        if setup['validation']:
            trainer.register_validation_hook(examples(1))
        drawn |= {kind.__name__ for hook in trainer.hooks for kind in type(hook).__mro__}
    assert {setup['ranks'] for setup in setups if 'before' in setup} == {1, 2}
    built_in = [getattr(hooks, name) for name in hooks.__all__]
    assert {
        x.__name__ for x in built_in if isinstance(x, type) and issubclass(x, hooks.Hook)
    } <= drawn


def simple(features, interruption, validation=None, **options):
    return {
        'source': 'list',
        'schedule': None,
        'averaging': False,
        'validation': validation,
        'ranking': {'trigger': every(5), 'max_checkpoints': None},
        'options': {'stop': 11, 'checkpoint_trigger': every(5), 'keep_last': None, **options},
        'ranks': 1,
        'hooks': [],
        'features': features,
        'interruptions': [interruption],
    }


#: Combinations that a few dozen seeds may miss.
CHOSEN = {
    'a signal before roll_back': simple({'roll_back_at': 8}, ('signal', 'post_optimize', 7)),
    'a stop before roll_back': simple({'roll_back_at': 8}, ('stop', 'post_optimize', 7)),
    'a signal before a NaN, with a function trigger': simple(
        {'RollbackHook': True, 'nan_at': [9]},
        ('signal', 'post_optimize', 7),
        checkpoint_trigger=lambda iteration, _: iteration % 5 == 0,
    ),
    'a second trigger': simple({'second trigger': 3}, ('signal', 'post_optimize', 6)),
    'a stop from the model in a validation': simple({}, ('stop', 'forward', 9), 'list'),
    'a stop from data that draws random numbers': {
        **simple({}, ('stop', 'fetch', 9)),
        'source': 'loader',
    },
    'a stop before the first update of a resume, with a generator in the dataset': {
        **simple({}, ('stop', 'forward', 1), 'list', checkpoint_trigger=every(1)),
        'source': 'Loader with private noise',
        'interruptions': [('exception', 'post_optimize', 4), ('stop', 'forward', 1)],
    },
    'a signal after a hook has let a file go': {
        **simple(
            {'RollbackHook': True},
            ('signal', 'post_optimize', 7),
            'list',
            checkpoint_trigger=every(3),
        ),
        'ranking': {'trigger': every(100), 'max_checkpoints': 1},
    },
    'a stop after an empty batch on the last rank': {
        **simple({'empty': [1, 5]}, ('stop', 'post_optimize', 1, 0)),
        'source': 'Loader by length',
        'ranks': 2,
    },
    'milestones on two ranks': {
        **simple({}, ('signal', 'post_optimize', 4, 1), keep_last=1),
        'source': 'Loader',
        'ranks': 2,
        'hooks': ['MilestoneHook'],
    },
    'a killed rank': {
        **simple({'RollbackHook': True, 'nan_at': [9], 'empty': [2]}, ('kill', 'review', 7, 1)),
        'source': 'Loader',
        'ranks': 2,
    },
}


@pytest.mark.parametrize('name', CHOSEN)
def test_a_chosen_run(name):
    assert check(CHOSEN[name]) == 'exact'


def test_a_validation_cut_short_is_repeated_alike_by_a_script_with_one_more_hook():
    setup = {**draw(0), 'source': 'list', 'validation': 'reshuffle', 'features': {}}
    setup['ranking'] = {'trigger': every(5), 'max_checkpoints': None}
    with tempfile.TemporaryDirectory() as name:
        whole, parts = Path(name, 'whole'), Path(name, 'parts')
        train(whole, setup, 0)
        train(parts, setup, 0, ('signal', 'on_evaluation_batch_end', 8))
        assert load(parts)['iteration'] == 5
        train(parts, setup, 1, ('stop', 'pre_step', 999))
        assert outcome(whole)['ranking'] == outcome(parts)['ranking']


if __name__ == '__main__':
    os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '1'  # lazy_dataset insists
    torch.set_num_threads(1)
    sys.exit('\n'.join(search(range(int(sys.argv[1]), int(sys.argv[2]) + 1))) or 0)
