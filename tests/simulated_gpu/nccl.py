"""The backend 'nccl': gloo moves the values, after a check of what NCCL would refuse or hang on.

The rules are those of torch's ProcessGroupNCCL, and of the warning in `new_group` that cites NCCL's
"Using multiple NCCL communicators concurrently":

- It has no CPU side, so torch refuses a CPU tensor unless the group has gloo as well.
- Tensors are dense and contiguous, and of a dtype that NCCL has. There is no bitwise reduction.
- Each rank has a card of its own.
- Any two ranks make their common calls in one order, across groups too, and with equal sizes.
- An asynchronous call is waited for before another group is used.
- A failed peer is not noticed before the timeout.

The host goes on after an asynchronous call, and waits in any other. On a card it would go on there
too, and hang at its next wait for the card. `send` and `recv` are not simulated.
"""

import collections
import sys
import time
import types
from concurrent import futures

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
_BITWISE = [int(x) for x in (c10d.ReduceOp.BAND, c10d.ReduceOp.BOR, c10d.ReduceOp.BXOR)]
_backends = []  # pybind would forget their Python class
#: The number of calls so far with each peer, by the default group.
_calls = collections.Counter()
#: The group and the job of each asynchronous call that nobody has waited for.
_under_way = {}
_stream = futures.ThreadPoolExecutor(1)


class NCCL(c10d.ProcessGroupGloo):
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        self.carrier = c10d.ProcessGroup(store, rank, size)  # takes the CPU's view of the tensors
        self.carrier._register_backend(CPU, c10d.ProcessGroup.BackendType.GLOO, self)
        _backends.append(self)


def _check_tensor(x):
    if x.layout is not torch.strided or not x.is_cuda:
        raise ValueError('NCCL takes only dense CUDA tensors')
    if x.dtype in _NO_SUCH_DTYPE:
        raise TypeError(f'NCCL has no {x.dtype}')


def _check_arguments(args, reduction):
    each(_check_tensor, args)
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    for argument in args:
        # A list within a list is copied to or from a buffer, and so may have any strides.
        for x in filter(torch.is_tensor, argument if isinstance(argument, list) else [argument]):
            if not any(x.is_contiguous(memory_format=one) for one in formats):
                raise ValueError('NCCL takes only contiguous tensors')
    if reduction in _BITWISE:
        raise ValueError('NCCL has no bitwise reduction')


def _announce(group, call, card, timeout):
    """Post `call` to each peer. Return a function that compares it with their matching calls."""
    store, own, world = c10d._get_default_store(), c10d.get_rank(), c10d.GroupMember.WORLD
    keys, deadline = {}, time.monotonic() + timeout.total_seconds()
    for peer in set(c10d.get_process_group_ranks(group)) - {own}:
        _calls[world, peer] += 1
        store.set(f'nccl/{own}/{peer}/{_calls[world, peer]}', f'{card} {call}')
        keys[peer] = f'nccl/{peer}/{own}/{_calls[world, peer]}'

    def compare():
        for peer, key in keys.items():
            while not store.check([key]):  # `get` would keep other threads from the store
                if time.monotonic() > deadline:
                    raise RuntimeError(f'NCCL has timed out: rank {peer} has not called {call}')
                time.sleep(0.0005)
            other_card, other_call = store.get(key).decode().split(' ', 1)
            if other_card == card:
                raise RuntimeError(f'NCCL refuses the ranks {own} and {peer} on the same card')
            if other_call != call:
                raise RuntimeError(f'NCCL hangs: rank {own} calls {call}, rank {peer} {other_call}')

    return compare


def _start(name, group, backend, named):
    """Check a call, and return the function that waits for the peers to make it too."""
    args, sizes, cards = list(named.values()), [], []
    reduction = named['reduce_op'].op() if 'reduce_op' in named else None
    _check_arguments(args, reduction)
    if any(other is not group for other, _ in _under_way.values()):
        raise RuntimeError(f'NCCL may hang: {name} overlaps with a call in another group')
    if OPERATORS[name] is not None:
        each(lambda x: sizes.append((x.numel(), x.dtype)), args[OPERATORS[name]])
    each(lambda x: cards.append(str(x.device)), args)
    call = f'{name}{sizes, reduction, named.get("root_rank")} in group {group.group_name}'
    return _announce(group, call, cards[0], backend.options._timeout)


def _over_gloo(operator, named):
    result = operator(*named.values())
    c10d.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def run(operator, *args):
    name, schema = operator.name().split('::')[1], operator._schema
    named = dict(zip((x.name for x in schema.arguments), args, strict=False))
    on_host = {key: each(lambda x: alias(x, CPU), value) for key, value in named.items()}
    group = c10d.ProcessGroup.unbox(named['process_group'])
    backend, done = group._get_backend(torch.device('cuda')), torch.futures.Future()
    done.set_result(args[0])
    work = torch._C._distributed_c10d._create_work_from_future(done)
    if isinstance(backend, NCCL):
        meet = _start(name, group, backend, named)
        on_host['process_group'] = backend.carrier.boxed()
        if name in ('_allgather_base_', '_reduce_scatter_base_'):  # NCCL ignores their shapes
            on_host = {key: each(torch.flatten, value) for key, value in on_host.items()}
        job = _stream.submit(lambda: meet() or _over_gloo(operator, on_host))
        # Only a wait in Python can be seen, so finish the calls that torch makes from C++ at once.
        caller = sys._getframe().f_back
        if named.get('async_op', True) and caller and caller.f_globals is vars(c10d):
            _under_way[work] = group, job
        else:
            job.result()
    else:  # gloo takes CUDA tensors too, and has none of these rules
        _over_gloo(operator, on_host)
    return (args[0], work.boxed()) if len(schema.returns) == 2 else work.boxed()


def install():
    def wait(work, *args, **kwargs):
        if work in _under_way:
            _under_way.pop(work)[1].result()
        return plain_wait(work, *args, **kwargs)

    plain_wait, c10d.Work.wait = c10d.Work.wait, wait
    c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE = NCCL, True
    c10d.default_pg_nccl_timeout = c10d.default_pg_timeout / 3
    torch.cuda.nccl.version = lambda: (0, 0, 0)  # torch logs it with each error of a collective
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None  # its timer needs CUDA
