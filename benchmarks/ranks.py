"""Two ranks beside a hand-written DDP loop with fused Adam, and FSDP's memory beside DDP's.

torchrun --nproc-per-node 2 benchmarks/ranks.py
"""

import argparse
import os
import statistics
import tempfile

import torch
from contenders import floor, padertrainer
from update import measure, quietly, ratio
from workloads import Transformer, as_model

import padertrainer as pt


def ddp_by_hand(net, data, device, folder):
    wrapper = torch.nn.parallel.DistributedDataParallel(net.to(device))
    wrapper.loss = net.loss
    floor(wrapper, data, device, folder)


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
        trainer.train([net.batch(), net.batch()], device=device)
    return census.bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--device', choices=['cpu', 'cuda'], default='cpu')
    parser.add_argument('--rounds', type=int, default=11)
    parser.add_argument('--updates', type=int, default=40)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.device == 'cuda':
        torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
    torch.distributed.init_process_group(
        'gloo' if options.device == 'cpu' else 'cpu:gloo,cuda:nccl'
    )
    times = {ddp_by_hand: [], padertrainer: []}
    for index in range(options.rounds):
        for contender in list(times)[:: (-1) ** index]:
            times[contender].append(
                measure(contender, Transformer, options.updates, options.device)
            )
    sizes = [memory(parallel, options.device) for parallel in ('ddp', 'fsdp')]
    if torch.distributed.get_rank() == 0:
        hand, ours = times.values()
        print(
            f'by hand {1e3 * statistics.median(hand):.1f} ms/update; ratio {ratio(ours, hand):.3f}'
        )
        print(f'state per rank: DDP {sizes[0] / 1e6:.1f} MB; FSDP ratio {sizes[1] / sizes[0]:.3f}')
    torch.distributed.destroy_process_group()


if __name__ == '__main__':
    main()
