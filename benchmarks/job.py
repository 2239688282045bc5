"""A whole job on the spoken digits, beside a tuned hand-written loop, Lightning and padertorch.

One worker computes spectra from the WAV files. Each contender has fused Adam, and validates and
saves before the first epoch and after each. The others use a DataLoader with persistent workers.
Each job has a process of its own, and the clock runs from after its imports until it returns.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

BATCH_SIZE = 32
#: The number of epochs, and every how manyth recording is used.
LENGTHS = {'long': (6, 1), 'short': (24, 8)}


class Spectra(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with wave.open(str(self.paths[index])) as file:
            samples = np.frombuffer(file.readframes(8000), np.int16) / 32768
        signal = np.pad(samples, (0, 8000 - len(samples)))
        frames = np.lib.stride_tricks.sliding_window_view(signal, 256)[::128] * np.hanning(256)
        spectrum = np.log(np.abs(np.fft.rfft(frames)) + 1e-3).T.astype(np.float32)
        return spectrum, int(self.paths[index].name[0])


class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv1d(129, 64, 5), nn.ReLU(), nn.Conv1d(64, 64, 5), nn.ReLU(),
            nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(64, 10),
        )  # fmt: skip

    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target)


def torch_loaders(train, validation):
    options = {'batch_size': BATCH_SIZE, 'num_workers': 1, 'persistent_workers': True}
    loader = torch.utils.data.DataLoader
    return loader(train, shuffle=True, **options), loader(validation, **options)


def by_hand(net, datasets, epochs, folder):
    train, validation = torch_loaders(*datasets)
    optimizer, losses = torch.optim.Adam(net.parameters(), fused=True), []
    for epoch in range(epochs + 1):
        for inputs, target in train if epoch else ():
            loss = net.loss(net(inputs), target)
            loss.backward()
            clip_grad_norm_(net.parameters(), 1e10)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        net.eval()
        with torch.no_grad():
            losses.append(statistics.mean(net.loss(net(x), y).item() for x, y in validation))
        net.train()
        torch.save([net.state_dict(), optimizer.state_dict()], Path(folder, 'latest.pth'))


def padertrainer(net, datasets, epochs, folder):
    from workloads import as_model

    import padertrainer as pt

    train, validation = (pt.data.Loader(x, BATCH_SIZE, workers=1) for x in datasets)
    trainer = pt.Trainer(
        as_model(pt, net), folder, pt.optimizer.Adam(), stop_trigger=(epochs, 'epoch')
    )
    trainer.register_validation_hook(validation)
    trainer.train(train, device='cpu')


def padertorch(net, datasets, epochs, folder):
    import padertorch as pt
    from workloads import as_model

    (train, validation), optimizer = torch_loaders(*datasets), pt.optimizer.Adam()
    optimizer.optimizer_kwargs['fused'] = True
    trainer = pt.Trainer(as_model(pt, net), folder, optimizer, stop_trigger=(epochs, 'epoch'))
    trainer.register_validation_hook(validation)
    trainer.train(train, device='cpu', progress_bar=False)


def lightning(net, datasets, epochs, folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch, index):
            self.log('loss', loss := net.loss(net(batch[0]), batch[1]))
            return loss

        def validation_step(self, batch, index):
            self.log('validation_loss', net.loss(net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(net.parameters(), fused=True)

    lightning.Trainer(
        max_epochs=epochs,
        num_sanity_val_steps=-1,  # a whole validation before the first epoch
        gradient_clip_val=1e10,
        accelerator='cpu',
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), *torch_loaders(*datasets))


CONTENDERS = {
    'hand-written': by_hand,
    'padertrainer': padertrainer,
    'padertorch': padertorch,
    'lightning': lightning,
}


def one_job(recordings, name, method, length):
    from update import quietly

    multiprocessing.set_start_method(method)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    importlib.import_module('torch._dynamo')  # torch's optimizers import it on their first use
    if name != 'hand-written':
        importlib.import_module(name)
    epochs, stride = LENGTHS[length]
    paths = sorted(Path(recordings).glob('*.wav'))
    takes = [int(path.stem.rpartition('_')[2]) for path in paths]
    datasets = [
        Spectra([x for x, take in zip(paths, takes, strict=True) if (take < 5) == held][::stride])
        for held in (False, True)
    ]
    with tempfile.TemporaryDirectory() as folder, quietly():
        start = time.perf_counter()
        CONTENDERS[name](Classifier(), datasets, epochs, folder)
        return time.perf_counter() - start


def start_job(*arguments):
    command = [sys.executable, __file__, arguments[0], '--job', *arguments[1:]]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def seconds(*arguments):
    with start_job(*arguments) as job:
        return float(job.stdout.read())


def peak_megabytes(*arguments):
    """Return the highest sum of the proportional set sizes of a job's processes."""
    import psutil

    peak = 0
    with start_job(*arguments) as job:
        main = psutil.Process(job.pid)
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):  # a worker has just ended
                processes = [main, *main.children(recursive=True)]
                peak = max(peak, sum(x.memory_full_info().pss for x in processes))
            time.sleep(0.05)
    if job.returncode:
        sys.exit(f'The job {arguments} has failed.')
    return peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('recordings', help='the folder of the Free Spoken Digit Dataset')
    parser.add_argument('--contenders', nargs='+', choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument('--methods', nargs='+', default=multiprocessing.get_all_start_methods())
    parser.add_argument('--lengths', nargs='+', choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument('--rounds', type=int, default=5)
    parser.add_argument('--job', nargs=3, help=argparse.SUPPRESS)
    options, order = parser.parse_args(), random.Random(0)
    if options.job:
        return print(one_job(options.recordings, *options.job))
    names = list(dict.fromkeys(['hand-written', *options.contenders]))
    for length in options.lengths:
        for method in options.methods:
            times = {name: [] for name in names}
            for _ in range(options.rounds):
                for name in order.sample(names, len(names)):
                    times[name].append(seconds(options.recordings, name, method, length))
            print(f'\n{f"{length} epochs, {method}":26} {"seconds":>8} {"/ hand":>8} {"MB":>6}')
            for name, own in times.items():
                ratios = [a / b for a, b in zip(own, times['hand-written'], strict=True)]
                memory = peak_megabytes(options.recordings, name, method, length)
                medians = map(statistics.median, (own, ratios))
                print('{:26} {:8.2f} {:8.2f} {:6.0f}'.format(name, *medians, memory), flush=True)


if __name__ == '__main__':
    main()
