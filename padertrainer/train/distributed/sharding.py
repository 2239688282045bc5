"""Putting a model under FSDP2, and making it a plain model again."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import distributed, nn
from torch.distributed import _composable_state
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from padertrainer import _ranks, _tensors
from padertrainer._types import Untyped
from padertrainer.train.compute import recurrent
from padertrainer.train.distributed import fsdp_limits, meta_model, mixed_precision
from padertrainer.train.distributed.block_calls import BlockCalls
from padertrainer.train.optim import state_placement
from padertrainer.train.optimizer import Optimizer, replace_parameters

#: A block with fewer parameters is not gathered by itself. It is gathered with the root module, and
#: stays gathered during the whole step.
SMALLEST_BLOCK = 500_000
#: The share of a block in bf16 or fp16 that may stay gathered in float32 for the whole step.
_MOST_UNCAST = 0.1
_CONTAINERS = (nn.ModuleList, nn.Sequential)


def _blocks(root: nn.Module) -> Iterator[nn.Module]:
    """Yield the blocks to shard separately, inner ones first.

    These are the large children of a ModuleList or Sequential that share no parameter with others.
    """
    uses = collections.Counter(p for _, p in root.named_parameters(remove_duplicate=False))
    for container in reversed([m for m in root.modules() if isinstance(m, _CONTAINERS)]):
        for block in container.children():
            own = list(block.parameters())
            large = sum(parameter.numel() for parameter in own) >= SMALLEST_BLOCK
            has_forward = type(block).forward is not nn.Module.forward
            if large and has_forward and all(uses[parameter] == 1 for parameter in own):
                yield block


def _cast_by_block(
    blocks: Sequence[nn.Module], dtype: torch.dtype | None
) -> tuple[dict[nn.Module, set[torch.Tensor]], list[torch.Tensor]]:
    """Return the parameters to gather in `dtype` by block, and these blocks' other parameters.

    FSDP gathers a block in one dtype, so the others go with the root module. A block with too many
    of them stays in float32.
    """
    cast, others, seen = {}, list[torch.Tensor](), set[torch.Tensor]()
    for block in blocks if dtype else ():
        assert dtype is not None
        own = [p for p in block.parameters() if p.ndim and p not in seen]
        chosen = set(mixed_precision.matrices(block, dtype, SMALLEST_BLOCK)) - seen
        rest = [p for p in own if p not in chosen]
        seen.update(own)
        if chosen and sum(p.numel() for p in rest) <= _MOST_UNCAST * sum(p.numel() for p in own):
            cast[block] = chosen
            others += rest
    return cast, others


class Sharding:
    """Shards `root` with FSDP2, until `undo` is called. `dtype` is that of autocast.

    The parameters are swapped inside the existing torch optimizers, so schedulers keep working.
    With `stays_sharded`, the parameters are DTensors before and afterwards.
    """

    def __init__(
        self,
        root: nn.Module,
        device: torch.device,
        optimizers: Iterable[Optimizer],
        dtype: torch.dtype | None,
        stays_sharded: bool,
    ) -> None:
        fsdp_limits.refuse_sparse_gradients(root)
        self._root, self._optimizers, self._stays_sharded = root, list(optimizers), stays_sharded
        self._until_undone = contextlib.ExitStack()
        self._until_undone.enter_context(recurrent.unflattened(root))
        mesh, given = meta_model.mesh(device.type), dict(root.named_parameters())
        ready = {name: p for name, p in given.items() if _tensors.is_sharded(p)}
        # FSDP would shard a DTensor once more, so it gets to see only their shapes.
        meta_model.replace(root, {p: meta_model.like(p, _on_meta(p)) for p in ready.values()})
        self._plain = dict(root.named_parameters())
        for parameter in (p for p in self._plain.values() if not p.is_meta):
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
            distributed.broadcast(parameter.data, 0)
        self._scalars = [p for p in self._plain.values() if p.ndim == 0]  # FSDP cannot shard these
        for scalar in self._scalars:
            scalar.data = scalar.data.to(device)
        self._watched: dict[torch.Tensor, str] = {}
        self._used: set[str] = set()
        blocks = list(_blocks(root))
        cast, uncast = _cast_by_block(blocks, dtype)
        root.uncast = nn.ParameterList(uncast)
        self._modules = [
            (module, type(module), {k: _shallow(v) for k, v in vars(module).items()})
            for module in root.modules()
        ]
        self._prefixes = {module: name for name, module in root.named_modules()}
        #: Whether each backward pass reduces its gradients, so that no rank holds them whole. In
        #: two dtypes, FSDP could not add up gradients that only some of the passes give.
        self.always_reduces = stays_sharded or bool(cast)
        for module in [*blocks, root]:
            ignored = {*self._scalars, *(uncast if module is not root else ())}
            policy = MixedPrecisionPolicy()
            if module in cast:
                policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
                mixed_precision.allow_float32(module, cast[module], device.type)
            sharded: Untyped = fully_shard(
                module, mesh=mesh, mp_policy=policy, ignored_params=ignored
            )
            module.register_forward_pre_hook(self._watch_use)
            sharded.set_reduce_scatter_unused_params(True, recurse=False)
        self.calls = BlockCalls(root, blocks)
        empty = dict(root.named_parameters())
        meta_model.replace(root, {empty[name]: _moved(p, mesh) for name, p in ready.items()})
        shards = dict(root.named_parameters())
        self._swap({given[name]: new for name, new in shards.items()})
        for module in [*blocks, root]:
            fsdp_limits.LostWrites(module, self._prefixes[module], shards)
        for parameter in self._plain.values():
            if parameter.ndim:
                parameter.data = parameter.data.new_empty(0)

    def _swap(self, replacements: dict[torch.Tensor, torch.Tensor]) -> None:
        for wrapper in self._optimizers:
            replace_parameters(wrapper, replacements)
            for group in wrapper.optimizer.param_groups:
                # No foreach or fused kernel takes sharded and plain parameters together.
                if self._scalars and 'foreach' in group:
                    group.update(foreach=False, **({'fused': None} if 'fused' in group else {}))
            state_placement.move(wrapper.optimizer, _tensors.placed_like)

    @contextlib.contextmanager
    def without_gradients(self) -> Iterator[None]:
        """Make a backward pass in the block add zeros to the gradients, even if it gives NaN."""
        used = set(self._used)
        with contextlib.ExitStack() as stack:
            for parameter in (*self._watched, *self._scalars):
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_hook(torch.zeros_like))
            yield
        self._used = used

    def _watch_use(self, module: nn.Module, inputs: object) -> None:
        """Register hooks that note which parameters of `module` get a gradient.

        Called after each gather. FSDP reuses the gathered objects, so each needs its hook once.
        """
        for name, parameter in module.named_parameters(self._prefixes[module]):
            gathered = parameter.ndim and not _tensors.is_sharded(parameter)
            if gathered and parameter.requires_grad and parameter not in self._watched:
                self._watched[parameter] = name
                parameter.register_post_accumulate_grad_hook(functools.partial(self._note, name))

    def _note(self, name: str, parameter: torch.Tensor) -> None:
        self._used.add(name)

    def finish_gradients(self, numbers: Sequence[float]) -> Sequence[float]:
        """Average the gradients of scalar parameters, and return the sums of `numbers`.

        A parameter that no rank has used gets the gradient None, where FSDP has left zeros.
        """
        named = dict(self._root.named_parameters())
        used = [name in self._used if p.ndim else p.grad is not None for name, p in named.items()]
        self._used.clear()
        sums = _ranks.sums(*numbers, *used)
        self._check_all_reduced()
        for parameter, votes in zip(named.values(), sums[len(numbers) :], strict=True):
            if not votes:
                parameter.grad = None
            elif parameter.ndim == 0:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                distributed.all_reduce(parameter.grad)
                parameter.grad /= distributed.get_world_size()
        return sums[: len(numbers)]

    def _check_all_reduced(self) -> None:
        for parameter, name in self._watched.items():
            if parameter.grad is not None:
                raise RuntimeError(
                    f'FSDP has missed a part of the gradient of {name.removeprefix("model.")}. '
                    "Use a block's parameters only within its forward, do not change its output "
                    'in place, and give activation checkpointing use_reentrant=False.'
                )

    def undo(self) -> None:
        """Move the weights to the CPU: the shards, or all into the user's own parameter objects."""
        sharded, final = dict(self._root.named_parameters()), dict(self._plain)
        cpus = meta_model.mesh('cpu') if self._stays_sharded else None
        for name, parameter in sharded.items():
            if self._stays_sharded and parameter.ndim:
                final[name] = _moved(parameter, cpus)
                continue
            final[name].data = _tensors.unsharded(parameter.detach()).to('cpu', copy=True)
            final[name].requires_grad_(parameter.requires_grad)
        for module, kind, before in self._modules:
            module.__class__ = kind
            # torch has no public way to take a module out of FSDP2.
            _composable_state._module_state_mapping.pop(module, None)  # noqa: SLF001
            for key in list(vars(module)):
                if 'fsdp' in key or 'composable_api' in key:
                    del vars(module)[key]
                elif key == '_parameters' or key.startswith(
                    ('_forward_', '_load_state_dict_', '_state_dict_')
                ):
                    vars(module)[key] = before[key]
        meta_model.replace(self._root, {self._plain[name]: new for name, new in final.items()})
        self._root.to('cpu')  # also makes recurrent layers look at their weights again
        self._until_undone.close()
        final = dict(self._root.named_parameters())
        self._swap({parameter: final[name] for name, parameter in sharded.items()})


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device='meta')


def _moved(parameter: torch.Tensor, mesh: Untyped) -> Untyped:
    rows = _tensors.local(parameter)
    return meta_model.like(parameter, _tensors.from_rows(rows, parameter.shape, mesh))


def _shallow(value: object) -> Untyped:
    return value.copy() if isinstance(value, dict) else None
