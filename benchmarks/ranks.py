"""Two ranks beside a hand-written DDP loop with fused Adam, and FSDP's memory beside DDP's.

torchrun --nproc-per-node 2 benchmarks/ranks.py
"""

import argparse
import itertools
import os
import statistics
import tempfile

import torch
from contenders import floor
from update import measure, quietly, ratio
from workloads import WORKLOADS, Transformer, as_model

import padertrainer as pt


def ddp_by_hand(net, data, device, folder):
    wrapper = torch.nn.parallel.DistributedDataParallel(net.to(device))
    wrapper.loss = net.loss
    floor(wrapper, data, device, folder)


class Indexed:
    """The timed data as a map-style dataset, which is read in order."""

    def __init__(self, data):
        self.size, self.batches = len(data), iter(data)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return next(self.batches)


class Stream:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def loader(data):
    return torch.utils.data.DataLoader(Indexed(data), batch_size=None)


class Ordinary(pt.train.hooks.Hook):
    """A user's hook, of which the trainer cannot know whether it asks for a stop or a save."""

    def pre_step(self, trainer):
        self.began = trainer.iteration

    def post_optimize(self, trainer, summary):
        self.ended = trainer.iteration


CASES = {
    'DataLoader': (loader, []),
    'DataLoader and a hook': (loader, [Ordinary]),
    'stream': (Stream, []),
    'stream and a hook': (Stream, [Ordinary]),
}


def pair(source, hooks):
    def by_hand(net, data, device, folder):
        ddp_by_hand(net, source(data), device, folder)

    def ours(net, data, device, folder):
        trainer = pt.Trainer(as_model(pt, net), folder, pt.optimizer.Adam())
        trainer.register_hook([hook() for hook in hooks])
        # As in the hand-written loop, each rank reads all of the timed data.
        trainer.train(pt.data.replicate(source(data)), device=device)

    return by_hand, ours


class Census(pt.train.hooks.Hook):
    """Adds up the memory behind this rank's parameters and optimizer state between updates."""

    def pre_step(self, trainer):
        states = trainer.optimizer.optimizer.state.values()
        tensors = [*trainer.model.parameters(), *(x for state in states for x in state.values())]
        local = [x.to_local() if hasattr(x, 'to_local') else x for x in tensors]
        self.bytes = sum(x.untyped_storage().nbytes() for x in local)


def memory(parallel, device):
    net, census = Transformer(), Census()
    with tempfile.TemporaryDirectory() as folder, quietly():
        trainer = pt.Trainer(as_model(pt, net), folder, pt.optimizer.Adam(), parallel=parallel)
        trainer.register_hook(census)
        trainer.train(pt.data.replicate([net.batch(), net.batch()]), device=device)
    return census.bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--device', choices=['cpu', 'cuda'], default='cpu')
    parser.add_argument('--rounds', type=int, default=11)
    parser.add_argument('--workloads', nargs='+', choices=WORKLOADS, default=['mlp', 'transformer'])
    parser.add_argument('--scale', type=float, default=1, help='times the usual number of updates')
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.device == 'cuda':
        torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
    torch.distributed.init_process_group(
        'gloo' if options.device == 'cpu' else 'cpu:gloo,cuda:nccl'
    )
    lines = []
    for name, case in itertools.product(options.workloads, CASES):
        workload, times = WORKLOADS[name], {contender: [] for contender in pair(*CASES[case])}
        updates = max(2, round(min(workload.updates, 500) * options.scale))
        for index in range(options.rounds):
            for contender in list(times)[:: (-1) ** index]:
                times[contender].append(measure(contender, workload, updates, options.device))
        hand, ours = times.values()
        milliseconds = 1e3 * statistics.median(hand)
        lines.append(
            f'{name}, {case}: by hand {milliseconds:.2f} ms; ratio {ratio(ours, hand):.3f}'
        )
    sizes = [memory(parallel, options.device) for parallel in ('ddp', 'fsdp')]
    lines.append(f'state per rank: DDP {sizes[0] / 1e6:.1f} MB; FSDP {sizes[1] / sizes[0]:.3f}')
    if torch.distributed.get_rank() == 0:
        print('\n'.join(lines))
    torch.distributed.destroy_process_group()


if __name__ == '__main__':
    main()
