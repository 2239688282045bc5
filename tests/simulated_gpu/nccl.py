"""The backend 'nccl': gloo moves the values, after a check of what NCCL would refuse or hang on.

The rules are those of torch's ProcessGroupNCCL, and of the warning in `new_group` that cites NCCL's
"Using multiple NCCL communicators concurrently":

- It has no CPU side, so torch refuses a CPU tensor unless the group has gloo as well.
- Tensors are dense and contiguous, and of a dtype that NCCL has. There is no bitwise reduction.
- Each rank has a card of its own.
- Any two ranks make their common calls in one order, across groups too, and with equal sizes.
- An asynchronous call is waited for before another group is used.
- A failed peer is not noticed before the timeout.

The host waits in each call. On a card it would go on, and hang at its next wait for the card.
"""

import collections
import sys
import time
import types

import torch
from torch.distributed import distributed_c10d as c10d

from tests.simulated_gpu.operators import CPU, alias, each

#: The operators of c10d, each with the position of the argument whose size all ranks share.
OPERATORS = {
    'allreduce_': 0, 'allreduce_coalesced_': 0, 'broadcast_': 0, 'reduce_': 0, 'gather_': 1,
    'scatter_': 0, 'allgather_': 0, '_allgather_base_': 0, 'allgather_into_tensor_coalesced_': 0,
    'reduce_scatter_': 1, '_reduce_scatter_base_': 0, 'reduce_scatter_tensor_coalesced_': 0,
    'alltoall_': None, 'alltoall_base_': None, 'barrier': None,
}  # fmt: skip
_NO_SUCH_DTYPE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_BITWISE = (c10d.ReduceOp.BAND, c10d.ReduceOp.BOR, c10d.ReduceOp.BXOR)
_backends = []  # pybind would forget their Python class
#: The number of calls so far with each peer, by the default group.
_calls = collections.Counter()
#: The group of each asynchronous call that nobody has waited for.
_under_way = {}


class NCCL(c10d.ProcessGroupGloo):
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        self.carrier = c10d.ProcessGroup(store, rank, size)  # takes the CPU's view of the tensors
        self.carrier._register_backend(CPU, c10d.ProcessGroup.BackendType.GLOO, self)
        _backends.append(self)


def _check_arguments(args):
    for argument in args:
        # A list within a list is copied to or from a buffer, and so may have any strides.
        for x in argument if isinstance(argument, list) else [argument]:
            if isinstance(x, torch.Tensor):
                _check_tensor(x)
            elif _is(x, 'ReduceOp') and c10d.ReduceOp.unbox(x).op in _BITWISE:
                raise ValueError('NCCL has no bitwise reduction')


def _check_tensor(x):
    if x.layout is not torch.strided or not x.is_cuda:
        raise ValueError('NCCL takes only dense CUDA tensors')
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if not any(x.is_contiguous(memory_format=one) for one in formats):
        raise ValueError('NCCL takes only contiguous tensors')
    if x.dtype in _NO_SUCH_DTYPE:
        raise TypeError(f'NCCL has no {x.dtype}')


def _is(value, name):
    return isinstance(value, torch.ScriptObject) and value._type().name() == name


def _meet(group, call, card, timeout):
    """Wait until each peer makes its next call that includes this rank, and compare the two."""
    store, own, world = c10d._get_default_store(), c10d.get_rank(), c10d.GroupMember.WORLD
    peers = [rank for rank in c10d.get_process_group_ranks(group) if rank != own]
    for peer in peers:
        _calls[world, peer] += 1
        store.set(f'nccl/{own}/{peer}/{_calls[world, peer]}', f'{card} {call}')
    deadline = time.monotonic() + timeout.total_seconds()
    for peer in peers:
        key = f'nccl/{peer}/{own}/{_calls[world, peer]}'
        while not store.check([key]):  # `get` would keep other threads from the store
            if time.monotonic() > deadline:
                raise RuntimeError(f'NCCL has timed out: rank {peer} has not called {call}')
            time.sleep(0.0005)
        other_card, other_call = store.get(key).decode().split(' ', 1)
        if other_card == card:
            raise RuntimeError(f'NCCL refuses the ranks {own} and {peer} on the same card')
        if other_call != call:
            raise RuntimeError(f'NCCL hangs: rank {own} calls {call}, rank {peer} {other_call}')


def _describe(name, group, named, args):
    sizes = []
    if OPERATORS[name] is not None:
        each(lambda x: sizes.append((x.numel(), x.dtype)), args[OPERATORS[name]])
    reduction = c10d.ReduceOp.unbox(named['reduce_op']).op if 'reduce_op' in named else None
    return f'{name}{sizes, reduction, named.get("root_rank")} in group {group.group_name}'


def run(operator, *args):
    name, args, pairs = operator.name().split('::')[1], list(args), {}
    named = dict(zip((x.name for x in operator._schema.arguments), args, strict=False))
    group = c10d.ProcessGroup.unbox(named['process_group'])
    backend = group._get_backend(torch.device('cuda'))
    if isinstance(backend, NCCL):  # gloo takes CUDA tensors too, and has none of these rules
        _check_arguments(args)
        if any(other is not group for other in _under_way.values()):
            raise RuntimeError(f'NCCL may hang: {name} overlaps with a call in another group')
        cards = []
        each(lambda x: cards.append(str(x.device)), args)
        _meet(group, _describe(name, group, named, args), cards[0], backend.options._timeout)
        args[list(named).index('process_group')] = backend.carrier.boxed()
    result = operator(*each(lambda x: pairs.setdefault(id(x), (x, alias(x, CPU)))[1], args))
    work = c10d.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    work.wait()
    # Only a wait in Python can be seen, so leave out the calls that torch makes from C++.
    if isinstance(backend, NCCL) and sys._getframe(1).f_globals is vars(c10d):
        _under_way[work] = group
    given = {id(host): tensor for tensor, host in pairs.values()}
    return each(lambda host: given.get(id(host), host), result)


def install():
    def wait(work, *args, **kwargs):
        _under_way.pop(work, None)
        return plain_wait(work, *args, **kwargs)

    plain_wait, c10d.Work.wait = c10d.Work.wait, wait
    c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE = NCCL, True
    c10d.default_pg_nccl_timeout = c10d.default_pg_timeout / 3
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None  # its timer needs CUDA
