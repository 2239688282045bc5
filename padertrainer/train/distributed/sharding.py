"""Putting a model under FSDP2, and making it a plain model again."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import distributed, nn
from torch.distributed import _composable_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from padertrainer import _ranks, _tensors
from padertrainer._types import Untyped
from padertrainer.train.optim import state_placement
from padertrainer.train.optimizer import Optimizer, replace_parameters

#: A block with fewer parameters is not gathered by itself. It is gathered with the root module, and
#: stays gathered during the whole step.
SMALLEST_BLOCK = 500_000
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


class Sharding:
    """Shards `root` with FSDP2, until `undo` is called.

    The parameters are swapped inside the existing torch optimizers, so schedulers keep working.
    """

    def __init__(
        self, root: nn.Module, device: torch.device, optimizers: Iterable[Optimizer]
    ) -> None:
        self._root, self._optimizers = root, list(optimizers)
        self._modules = [
            (module, type(module), {k: _shallow(v) for k, v in vars(module).items()})
            for module in root.modules()
        ]
        self._plain = dict(root.named_parameters())
        for parameter in self._plain.values():
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
            distributed.broadcast(parameter.data, 0)
        self._scalars = [p for p in self._plain.values() if p.ndim == 0]  # FSDP cannot shard these
        for scalar in self._scalars:
            scalar.data = scalar.data.to(device)
        mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
        self._prefixes = {module: name for name, module in root.named_modules()}
        self._watched: set[torch.Tensor] = set()
        self._used: set[str] = set()
        #: True while some rank has run out of examples in an evaluation. That rank runs no
        #: `review`, so the others announce each block that they gather, and it joins the gather.
        self.announces_blocks = False
        self._blocks: list[Untyped] = list(_blocks(root))
        for module in [*self._blocks, root]:
            sharded: Untyped = fully_shard(module, mesh=mesh, ignored_params=set(self._scalars))
            module.register_forward_pre_hook(self._watch_use)
            sharded.set_reduce_scatter_unused_params(True, recurse=False)
        for number, block in enumerate(self._blocks, 1):
            block.register_forward_pre_hook(functools.partial(self._announce, number), prepend=True)
        self._swap({self._plain[name]: new for name, new in root.named_parameters()})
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

    def _announce(self, number: int, block: nn.Module, inputs: object) -> None:
        if self.announces_blocks:
            _ranks.maxima(number)

    def follow_the_others(self) -> None:
        """Called after this rank's step: join the gathers of the blocks that others still call."""
        while self.announces_blocks and (number := int(_ranks.maxima(0)[0])):
            self._blocks[number - 1].unshard()
            self._blocks[number - 1].reshard()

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
                self._watched.add(parameter)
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
        for parameter, votes in zip(named.values(), sums[len(numbers) :], strict=True):
            if not votes:
                parameter.grad = None
            elif parameter.ndim == 0:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                distributed.all_reduce(parameter.grad)
                parameter.grad /= distributed.get_world_size()
        return sums[: len(numbers)]

    def undo(self) -> None:
        """Gather the weights into the user's own parameter objects, on the CPU."""
        sharded = dict(self._root.named_parameters())
        for name, parameter in sharded.items():
            self._plain[name].data = _tensors.unsharded(parameter.detach()).to('cpu', copy=True)
            self._plain[name].requires_grad_(parameter.requires_grad)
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
        self._root.to('cpu')  # also makes recurrent layers look at their weights again
        self._swap({parameter: self._plain[name] for name, parameter in sharded.items()})


def _shallow(value: object) -> Untyped:
    return value.copy() if isinstance(value, dict) else None
