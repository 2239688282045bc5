"""Each rank's peak memory for a model from the meta device, under FSDP with sharded checkpoints.

The peak is the resident memory beyond what the rank has after its imports. It is divided by the
rank's share of the weights, the gradients and Adam's two moments, plus one whole block. One job
starts, validates, saves, rolls back and ends. A second job resumes, and then tests the best
checkpoint. It needs Linux, and of memory 6 and of disk 12 times the size of the weights.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from sharded import finish, resident, start
from torch import nn

import padertrainer as pt

TARGET = 1.3


class Deep(pt.Model):
    def __init__(self, width, depth):
        super().__init__()
        self.first, self.last = nn.Linear(8, width), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(depth)
        )

    def forward(self, x):
        hidden = self.first(x)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden)

    def review(self, x, output):
        return {'loss': (output - x.sum(1, keepdim=True)).square().mean()}


class Peaks(pt.train.hooks.Hook):
    """Notes the peak of each phase. The phases follow each other without a gap."""

    def __init__(self, phase):
        self.base, self.phase, self.peaks = resident('VmRSS'), phase, {}
        self.rolls_back = phase == 'start'

    def begin(self, phase):
        peak = resident('VmHWM') - self.base
        Path('/proc/self/clear_refs').write_text('5')  # resets the peak
        self.peaks[self.phase], self.phase = max(peak, self.peaks.get(self.phase, 0)), phase

    def on_before_backward(self, trainer, loss):
        self.begin('update')

    def post_optimize(self, trainer, summary):
        self.begin('update')
        if self.rolls_back and trainer.iteration == 2:
            self.rolls_back = False
            trainer.roll_back('latest')
            self.begin('rollback')

    def on_save_checkpoint(self, trainer, checkpoint):
        self.begin('save')

    def on_train_end(self, trainer):
        self.begin('end')


def job(folder, options, resumes):
    peaks = Peaks('resume' if resumes else 'start')
    pt.seed_everything(0)
    with torch.device('meta'):
        model = Deep(options.width, options.depth)
    weights, block = (sum(p.nbytes for p in x.parameters()) for x in (model, model.blocks[0]))
    trainer = pt.Trainer(
        model,
        folder,
        pt.optimizer.Adam(lr=1e-5),
        checkpoint_trigger=(2, 'iteration'),
        stop_trigger=(6 if resumes else 4, 'iteration'),
        precision=options.precision,
        parallel='fsdp',
        sharded_checkpoints=True,
    )
    data = pt.data.Loader(list(torch.randn(16, 4, 8)))
    trainer.register_validation_hook(pt.data.take(data, 2))
    trainer.register_hook(peaks)
    trainer.train(data, resume=resumes, device='cpu')
    if resumes:
        peaks.begin('test')
        trainer.test(pt.data.take(data, 2), checkpoint='best')
    peaks.begin('')
    allowed = 4 * weights / trainer.world_size + block
    ratios = ', '.join(f'{phase} {peak / allowed:.2f}' for phase, peak in peaks.peaks.items())
    sizes = f'{weights / 1e6:.0f} MB of weights, over {allowed / 1e6:.0f} MB'
    os.write(1, f'rank {trainer.rank}, {sizes}: {ratios}\n'.encode())
    raise SystemExit(max(peaks.peaks.values()) > TARGET * allowed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--width', type=int, default=1280)
    parser.add_argument('--depth', type=int, default=20)
    parser.add_argument('--precision', default='fp32')
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        codes = [finish(start(job, folder, options, resumes), 900) for resumes in (False, True)]
    if codes != [[0, 0], [0, 0]]:
        raise SystemExit(f'A rank has failed, or has missed the target of {TARGET}.')


if __name__ == '__main__':
    main()
