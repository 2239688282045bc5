"""The table in docs/reference/saving.rst, cell by cell, on one rank and on two."""

import shutil
import warnings

import pytest
import torch

import padertrainer as pt
from tests.helpers import Net, every, examples, link, listing, load, make, on
from tests.ranks.launch import all_succeed, on_ranks

#: By row of the table, events in it, each with the iteration at which the test acts.
ROWS = {
    'opening': [('setup', -1), ('on_load_checkpoint', -1), ('on_train_start', 4)],
    'round': [('pre_step', 6), ('on_summary', 6)],
    'busy': [
        ('post_step', 6),
        ('on_after_backward', 6),
        ('post_optimize', 6),
        ('on_evaluation_batch_end', 6),
        ('on_save_checkpoint', 8),
    ],
    'ended': [('on_train_end', 10), ('close', 10), ('teardown', 10)],
    'failed': [('on_exception', 7)],
}
CELLS = [(row, event, at) for row, events in ROWS.items() for event, at in events]
pytestmark = pytest.mark.parametrize('ranks', [1, 2])
each_cell = pytest.mark.parametrize(('row', 'event', 'at'), CELLS)


class Fails(Net):
    def forward(self, example):
        return 1 / (example['id'] // self.ranks - 7) and super().forward(example)


def new(folder, stop, model=Net):
    return make(folder, model, stop=stop, checkpoint_trigger=every(4), summary_trigger=every(2))


@pytest.fixture(scope='module')
def runs_at_4():
    return {}


@pytest.fixture
def folder(tmp_path, tmp_path_factory, runs_at_4, ranks):
    """A copy of a run that has stopped at iteration 4."""
    if ranks not in runs_at_4:
        first = tmp_path_factory.mktemp('first')

        def train(rank):
            new(first, 4).train(pt.data.shard(examples(40)))

        train(0) if ranks == 1 else all_succeed(ranks, train)
        runs_at_4[ranks] = first
    return shutil.copytree(runs_at_4[ranks], tmp_path / 'run', symlinks=True)


def run(folder, ranks, row, event, at, action, only_rank=None):
    """Resume a run at 4 and train to 10, saving at 8 and 10. Call `action` once, in `event`.

    Return of each rank: what `action` returned, the trainer's saves and loads, and its warnings.
    """

    def train(rank):
        def act(trainer, *args):
            if trainer.iteration == at and not results:
                results.append(None)
                if only_rank in (None, rank):
                    results[0] = action(trainer)
                log.append('acted')

        results, log, data = [], [], pt.data.shard(examples(40))
        trainer = new(folder, 10, Fails if row == 'failed' else Net)
        trainer.model.ranks = ranks
        watch = on(
            on_save_checkpoint=lambda t, state: log.append(f'save {state["iteration"]}'),
            on_load_checkpoint=lambda t, state: log.append(f'load {state["iteration"]}'),
        )
        evaluates = on(on_train_batch_end=lambda t, _: t.evaluate(examples(ranks)))
        trainer.register_hook([watch, on(**{event: act})])
        trainer.register_hook([evaluates] if 'evaluation' in event else [])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            try:
                trainer.train(data, resume=True)
            except ZeroDivisionError:
                assert row == 'failed'
        ours = [str(w.message) for w in caught if 'torch/' not in w.filename]
        return results[0], log, ours

    return [train(0)] if ranks == 1 else all_succeed(ranks, train)


def after_acting(log):
    return log[log.index('acted') + 1 :]


def assert_whole(folder):
    """Each file that a run can resume from has made as many steps as it counts, and a position."""
    for name in listing(folder):
        state = torch.load(folder / 'checkpoints' / name)
        steps = [int(entry['step']) for entry in state['optimizer']['state'].values()] or [0]
        seen = int(state['model']['norm.num_batches_tracked'])
        assert set(steps) == {seen} == {state['iteration']} == {state['run']['iteration']}, name


@each_cell
def test_a_save_to_the_default_path(folder, ranks, row, event, at):
    def save(trainer):
        trainer.model.last.bias.data.add_(100 * (row == 'ended'))
        if trainer.rank == ranks - 1:  # any one rank may ask
            trainer.save_checkpoint()

    _, log, warned = run(folder, ranks, row, event, at, save)[-1]
    at_once = ranks == 1 and row in ('round', 'ended')
    if row == 'failed':
        assert after_acting(log) == [] and link(folder) == 'ckpt_4.pth'
        assert len(warned) == 1 and 'ckpt_7.pth is not saved: the run has failed' in warned[0]
        return
    saved = {'opening': 4, 'round': 6, 'busy': at + 1, 'ended': 10}[row]
    is_saved_again = row == 'ended' or event == 'on_save_checkpoint'
    saved = at if is_saved_again else saved
    if at_once:
        assert log[log.index('acted') - 1] == f'save {saved}'
    else:
        assert [entry for entry in after_acting(log) if 'save' in entry][0] == f'save {saved}'
    assert log.count(f'save {saved}') == 1 + is_saved_again and not warned
    assert (load(folder)['model']['last.bias'] > 50) == (row == 'ended')
    assert_whole(folder)


@each_cell
def test_a_save_to_a_path_of_ones_own(folder, ranks, row, event, at):
    def save(trainer):
        trainer.save_checkpoint(folder / 'mine.pth')
        return trainer.rank > 0 or torch.load(folder / 'mine.pth')['iteration'] == at

    for was_there, _, warned in run(folder, ranks, row, event, at, save):
        assert was_there and not warned
    resumable = ranks == 1 and row in ('round', 'ended')
    assert ('run' in torch.load(folder / 'mine.pth')) == resumable
    assert link(folder) == ('ckpt_4.pth' if row == 'failed' else 'ckpt_10.pth')
    assert_whole(folder)


@each_cell
def test_a_load(folder, ranks, row, event, at):
    def load_and_look(trainer):
        trainer.load_checkpoint()
        return trainer.iteration

    asker = ranks - 1 if row == 'busy' else None
    results = run(folder, ranks, row, event, at, load_and_look, asker)
    iteration, log, warned = results[-1]
    latest = {'ended': 10, 'busy': 4 if at < 8 else 8}.get(row, 4)
    if row == 'busy':
        assert iteration == at
        assert after_acting(log)[:2] == [f'load {latest}', f'save {latest}']
    else:
        assert iteration == latest and log[log.index('acted') - 1] == f'load {latest}'
        expected = {'round': ['save 4'], 'ended': [], 'failed': []}
        assert row == 'opening' or after_acting(log)[:1] == expected[row]
    assert all(result[1] == log for result in results) and not warned
    assert link(folder) == ('ckpt_4.pth' if row == 'failed' else 'ckpt_10.pth')
    assert_whole(folder)


@each_cell
def test_a_rollback(folder, ranks, row, event, at):
    def ask(trainer):
        trainer.roll_back('ckpt_0.pth', 0.5)
        return trainer.iteration

    results = run(folder, ranks, row, event, at, ask, only_rank=ranks - 1)
    iteration, log, warned = results[-1]
    assert iteration == at and all(result[1] == log for result in results)
    if row == 'failed':
        assert warned == ['roll_back does nothing: the run has failed.']
        assert link(folder) == 'ckpt_4.pth'
        return
    rest = after_acting(log)
    assert rest[rest.index('load 0') + 1] == 'save 0' and not warned
    assert link(folder) == ('ckpt_0.pth' if row == 'ended' else 'ckpt_10.pth')
    assert load(folder)['optimizer']['param_groups'][0]['lr'] == 0.005
    assert_whole(folder)


def test_without_a_run(tmp_path, ranks):
    def use(rank):
        trainer = make(tmp_path)
        trainer.train(pt.data.shard(examples(8)))
        trainer.model.last.bias.data.fill_(7)
        trainer.save_checkpoint()
        trainer.save_checkpoint(tmp_path / 'mine.pth')
        if ranks > 1:
            torch.distributed.barrier()
        other = make(tmp_path)
        other.load_checkpoint()
        with pytest.raises(RuntimeError, match='roll_back needs a run'):
            other.roll_back()
        return other.iteration, other.model.last.bias.item()

    assert ([use(0)] if ranks == 1 else all_succeed(2, use)) == [(4, 7)] * ranks
    assert torch.load(tmp_path / 'mine.pth')['model']['last.bias'] == 7
    assert_whole(tmp_path)


def test_a_load_after_the_end_costs_no_file(folder, ranks):
    def look_at_the_first(trainer):
        if trainer.rank == 0:
            (trainer.checkpoint_dir / 'ckpt_latest.pth').unlink()
            (trainer.checkpoint_dir / 'ckpt_latest.pth').symlink_to('ckpt_0.pth')
        trainer.load_checkpoint()
        return trainer.iteration

    assert run(folder, ranks, 'ended', 'on_train_end', 10, look_at_the_first)[0][0] == 0
    assert 'ckpt_10.pth' in listing(folder)


def test_what_only_a_later_rank_asks_for_is_not_lost_in_silence(folder, ranks):
    def save(trainer):
        trainer.save_checkpoint(folder / 'mine.pth')

    warned = run(folder, ranks, 'busy', 'post_step', 6, save, only_rank=ranks - 1)[-1][2]
    assert (folder / 'mine.pth').exists() == (ranks == 1)
    assert len(warned) == ranks - 1 and all('only rank 0 writes' in text for text in warned)


def test_a_load_in_the_round_needs_all_ranks(tmp_path, ranks):
    def train(rank):
        trainer, done = make(tmp_path), []
        loads = lambda t: rank == ranks - 1 and t.iteration == 1 and not done  # noqa: E731
        trainer.register_hook(
            on(pre_step=lambda t: loads(t) and done.append(t.load_checkpoint()) and None)
        )
        trainer.train(pt.data.shard(examples(20)))
        return len(done)

    if ranks == 1:
        assert train(0) == 1
    else:
        assert all('all ranks must call it' in str(error) for error in on_ranks(2, train))
