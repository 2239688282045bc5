"""Random runs, interrupted at random, end as the uninterrupted ones do, or say that they cannot.

A longer search: python -m tests.train.test_differential FIRST_SEED LAST_SEED
"""

import contextlib
import io
import itertools
import os
import random
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import padertrainer as pt
from padertrainer.train import hooks
from tests import sources
from tests.helpers import every, examples, forked, link, listing, load, make, on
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
EVENTS = [
    'pre_step', 'on_train_batch_start', 'post_step', 'on_before_optimizer_step', 'post_optimize',
    'on_train_epoch_start', 'on_train_epoch_end', 'on_evaluation_batch_end', 'on_evaluation_end',
    'on_summary', 'on_save_checkpoint', 'on_checkpoint_saved',
]  # fmt: skip


class Interrupted(Exception):
    pass


def interrupt(way):
    if way in ('signal', 'kill'):
        os.kill(os.getpid(), signal.SIGTERM if way == 'signal' else signal.SIGKILL)
    else:
        raise hooks.StopTraining if way == 'stop' else Interrupted


def draw(seed):
    rng = random.Random(seed)
    pick = rng.choice
    return {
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
        },
        'interruptions': [
            (pick(['signal', 'kill', 'exception', 'stop']), pick(EVENTS), rng.randint(1, 7))
            for _ in range(rng.randint(1, 3))
        ],
    }


def train(folder, setup, seed, interruption=None):
    def count(trainer, *args):
        if next(calls) == interruption[2]:
            interrupt(interruption[0])

    def note(message, *args):
        with open(folder.with_suffix('.warnings'), 'a') as file:
            print(message, file=file)

    # A run that has saved nothing starts again, and so needs its own seed.
    seed = seed if any(name[5].isdigit() for name in listing(folder)) else 0
    trainer = make(
        folder, Jumpy, seed=seed, loss_weights={'fit': 1, 'size': 0.1}, **setup['options']
    )
    register_schedule(trainer, setup['schedule'])
    if setup['averaging']:
        trainer.register_hook(hooks.WeightAveragingHook(0.5))
    if setup['validation']:
        trainer.register_validation_hook(
            HELD_OUT[setup['validation']](), 'score', **setup['ranking']
        )
    if any(name[5].isdigit() for name in listing(folder)):
        trainer.register_hook(on(on_train_batch_end=lambda *_: note('trained after a resume')))
    calls = itertools.count(1)
    trainer.register_hook(on(**{interruption[1]: count}) if interruption else on())
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter('always')
        warnings.showwarning = note
        with contextlib.suppress(Interrupted, pt.TrainingInterrupted):
            trainer.train(SOURCES[setup['source']](), resume='auto', progress_bar=False)


def outcome(folder, setup):
    final = load(folder)
    values = [final['model'], final.get('averaged_model', {})]
    ranking = final['hooks'].get('BackOffValidationHook', {}).get('ckpt_ranking')
    return {
        'weights': [{key: value.tolist() for key, value in part.items()} for part in values],
        'rates': [group['lr'] for group in final['optimizer']['param_groups']],
        'counters': (final['iteration'], final['epoch']),
        'ranking': ranking,
        'best': ranking and link(folder, 'best_score'),
        'files': listing(folder),
    }


def check(seed):
    """Return whether the run was exact. Raises if it was not, and has not said so."""
    setup = draw(seed)
    with tempfile.TemporaryDirectory() as name:
        whole, parts = Path(name, 'whole'), Path(name, 'parts')
        train(whole, setup, 0)
        stopped_at = set()
        for number, interruption in enumerate(setup['interruptions']):
            if interruption[0] == 'kill':
                assert forked(train, parts, setup, number, interruption) in (0, -signal.SIGKILL)
            else:
                train(parts, setup, number, interruption)
            if interruption[0] in ('signal', 'stop') and listing(parts):
                stopped_at.add(link(parts))
        train(parts, setup, 9)
        expected, result = outcome(whole, setup), outcome(parts, setup)
        log = parts.with_suffix('.warnings')
        said = log.read_text() if log.exists() else ''
        has_warned, has_resumed = 'not exact' in said, 'trained after a resume' in said
    # Racing threads never repeat a run, so without a resume there is nothing to compare.
    if setup['source'] in DOUBTFUL and (has_warned or not has_resumed):
        return False
    # The file of a stop is one more. With `keep_last` it may take the place of an older one.
    if stopped_at - set(expected['files']):
        differing = set(expected.pop('files')) ^ set(result.pop('files'))
        if setup['options']['keep_last'] is None or not differing & stopped_at:
            assert differing <= stopped_at, (seed, setup, differing)
    different = [key for key in expected if expected[key] != result[key]]
    assert not different and not has_warned, (seed, different, has_warned, setup)
    return True


@pytest.mark.parametrize('first', range(0, 60, 15))
def test_interrupted_runs(first):
    assert sum(map(check, range(first, first + 15))) >= 10


def test_a_validation_cut_short_is_repeated_alike_by_a_script_with_one_more_hook():
    setup = {**draw(0), 'source': 'list', 'validation': 'reshuffle'}
    setup['ranking'] = {'trigger': every(5), 'max_checkpoints': None}
    with tempfile.TemporaryDirectory() as name:
        whole, parts = Path(name, 'whole'), Path(name, 'parts')
        train(whole, setup, 0)
        train(parts, setup, 0, ('signal', 'on_evaluation_batch_end', 8))
        train(parts, setup, 1, ('stop', 'pre_step', 999))
        assert outcome(whole, setup)['ranking'] == outcome(parts, setup)['ranking']


if __name__ == '__main__':
    torch.set_num_threads(1)
    counts = {True: 0, False: 0, 'failed': 0}
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            counts[check(seed)] += 1
        except Exception as error:
            counts['failed'] += 1
            print(f'Seed {seed}: {error!r}', flush=True)
    print('{} exact, {} warned, {} failed'.format(*counts.values()))
    sys.exit(counts['failed'] > 0)
