"""Each rule of the simulated NCCL can fail. On real cards, some of these calls would hang."""

import datetime

import pytest
import torch
from torch import distributed

from tests.ranks.launch import all_succeed


def ones(*shape, **options):
    return torch.ones(*shape or [2], device='cuda', **options)


def break_each_rule(rank):
    torch.cuda.set_device(rank)
    distributed.init_process_group('nccl')
    mixed, gloo = (distributed.new_group(backend=x) for x in ('cpu:gloo,cuda:nccl', 'gloo'))
    brief = distributed.new_group()
    reduce = distributed.all_reduce

    def refused(message, function, *arguments, **options):
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            function(*arguments, **options)

    refused('No backend type associated with device type cpu', reduce, torch.ones(2))
    refused('only dense', reduce, ones().to_sparse())
    refused('only dense', reduce, ones().to_sparse(), group=mixed)
    refused('only dense CUDA', distributed.all_gather, [torch.ones(2), torch.ones(2)], ones())
    refused('only contiguous', distributed.broadcast, ones(2, 3).T, 0)
    refused('no torch.int16', distributed.broadcast, ones(dtype=torch.int16), 0)
    refused('no bitwise', reduce, ones(dtype=torch.int32), distributed.ReduceOp.BOR)
    refused('same card', reduce, torch.ones(2, device='cuda:0'))
    refused('hangs', reduce, ones(2 + rank))
    refused('hangs', reduce, ones(dtype=[torch.float32, torch.int32][rank]))
    refused('hangs', distributed.broadcast, ones(), rank)
    refused('hangs', [reduce, lambda x: distributed.broadcast(x, 0)][rank], ones())
    refused('hangs', reduce, ones(), [distributed.ReduceOp.SUM, distributed.ReduceOp.MAX][rank])
    for group in [None, mixed][:: (-1) ** rank]:  # the same calls, in two orders
        refused('hangs', reduce(ones(), group=group, async_op=True).wait)

    first, second = reduce(ones(), async_op=True), reduce(ones(), async_op=True)
    first.wait()
    refused('overlaps', reduce, ones(), group=mixed)
    second.wait()

    # What the rules allow still works, and gloo has none of them.
    for tensor, group in [(ones(), None), (ones(), mixed), (torch.ones(2), mixed)]:
        reduce(tensor, group=group)
        assert tensor.tolist() == [2, 2]
    reduce(torch.ones(2, 3, device='cuda:0').T, group=gloo)
    distributed.barrier(device_ids=[rank])

    # Rank 0 goes on to the barrier although rank 1 has not made its call yet.
    tensor = ones()
    work = reduce(tensor, async_op=True) if rank == 0 else None
    distributed.barrier(gloo)
    (work or reduce(tensor, async_op=True)).wait()
    assert tensor.tolist() == [2, 2]

    if rank == 0:
        brief._get_backend(torch.device('cuda'))._set_default_timeout(datetime.timedelta(0, 0.05))
        refused('timed out', reduce, ones(), group=brief)
    distributed.barrier(gloo)


if __name__ == '__main__':
    all_succeed(2, break_each_rule)
