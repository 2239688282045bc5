"""A real Jupyter kernel."""

import sys

import nbformat
from nbclient import NotebookClient

from tests.helpers import ROOT

SET_UP = f"""
import os, signal, sys, time
sys.path.insert(0, {str(ROOT)!r})
import pandas
import padertrainer as pt
from tests.helpers import every, examples, make, on

def dawdle(trainer, summary):
    time.sleep(0.6 * (trainer.iteration in (0, 4)))  # the bar shows after half a second
    if trainer.iteration == 3:
        os.kill(os.getpid(), signal.SIGINT)  # what the stop button sends

trainer = make('run', stop=8, summary_trigger=every(1))
trainer.register_validation_hook(examples(1))
slow = lambda trainer, batch: time.sleep(0.6 * (trainer.iteration == 3))
trainer.register_hook(on(post_optimize=dawdle, on_evaluation_batch_start=slow))
"""
PLOT = """
%matplotlib inline
curves = pandas.DataFrame(pt.io.read_curves('run'))
losses = curves.pivot(index='iteration', columns='tag', values='value')['training/loss'].dropna()
losses.plot()
print(list(losses.index))
"""


def test_train_interrupt_train_on_and_plot(tmp_path):
    train = "trainer.train(examples(3), resume='auto')"
    state = "print(pt.io.read_results(['run'])[0]['state'])"
    cells = [nbformat.v4.new_code_cell(x) for x in (SET_UP, train, state, train, state, PLOT)]
    client = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=200, allow_errors=True)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable
    client.km.transport, client.km.ip = 'ipc', str(tmp_path / 'kernel')
    _, first, between, second, after, plot = client.execute(cwd=tmp_path, cleanup_kc=True).cells

    def text(cell):
        return ''.join(output.get('text', '') for output in cell.outputs)

    errors = [x.ename for cell in client.nb.cells for x in cell.outputs if 'ename' in x]
    assert errors == ['KeyboardInterrupt']
    assert (text(between), text(after)) == ('interrupted\n', 'finished\n')
    for cell, place in ((first, '| 4/8 ['), (second, '| 8/8 [')):
        assert {output.name for output in cell.outputs if 'name' in output} == {'stdout'}
        left_on_screen = [line.rpartition('\r')[2] for line in text(cell).split('\n')]
        [bar] = [line for line in left_on_screen if '%|' in line]
        assert place in bar and '\x1b' not in text(cell)
    assert text(plot) == f'{list(range(1, 9))}\n'
    assert any('image/png' in output.get('data', ()) for output in plot.outputs)
