"""Wrappers of torch's optimizers, which clip the gradients and get their parameters later.

`gradient_clipping` is the limit on the 2-norm of all gradients together. With None, the norm is
logged but not limited.

`fused=None` uses torch's fused kernels whenever they give the right result. True raises an error
where they would not, and False never uses them.

`groups` is a list such as ``[{'params': 'encoder.*', 'lr': 1e-5}]``. 'params' is a shell pattern on
the parameters' names, or a list of patterns. A parameter gets the settings of every entry that
matches, and later entries win. The Trainer builds the groups.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import optim

from padertrainer import _tensors
from padertrainer._checks import flag, is_number, plain
from padertrainer._types import Checkpoint, Device, Summary, Untyped, UserOptimizer, UserValue
from padertrainer.train.compute import devices
from padertrainer.train.optim import fusing, state_placement
from padertrainer.train.optim.groups import Entry, checked

__all__ = ['SGD', 'Adadelta', 'Adam', 'AdamW', 'Optimizer', 'wrap']

_NO_LIMIT = 1e10
#: The entries that a scheduler adds to a parameter group.
SCHEDULERS_KEYS = ('initial_lr', 'max_lr', 'min_lr', 'base_momentum', 'max_momentum')
Groups = Sequence[Mapping[str, UserValue]] | None


class Optimizer:
    """Wraps `optimizer_cls(parameters, **kwargs)`, which it builds in `set_parameters`."""

    optimizer_cls: Untyped = None
    #: The torch optimizer. A Trainer never replaces it, so a scheduler may hold it.
    optimizer: Untyped = None
    parameters: Untyped = None
    fused: bool | None = None
    _group_entries: list[Entry] | None = None
    _chooses_kernel = False  # stays False for a torch optimizer that the user has built

    def __init__(self, gradient_clipping: float | None, **kwargs: UserValue) -> None:
        if gradient_clipping is not None and not (
            is_number(gradient_clipping) and gradient_clipping > 0
        ):
            raise ValueError(
                f'gradient_clipping={gradient_clipping!r} is not valid. '
                'Give a norm above 0, or None for no clipping.'
            )
        self.gradient_clipping = gradient_clipping
        fused = kwargs.pop('fused', None)
        self.fused = None if fused is None else flag('fused', fused, 'None, ')
        if self.fused and self.optimizer_cls not in fusing.FUSABLE:
            raise ValueError(f'fused=True: {type(self).__name__} has no fused form. Pass None.')
        if isinstance(kwargs.get('lr'), str):
            raise ValueError(f'lr={kwargs["lr"]!r} is a string. Give a number.')
        self._group_entries = checked(kwargs.pop('groups', None))
        self.optimizer_kwargs = {key: plain(value) for key, value in kwargs.items()}

    def set_parameters(self, parameters: Iterable[UserValue]) -> None:
        """Build the torch optimizer for `parameters`.

        The Trainer calls it with the model's parameters. To choose among these, call it yourself
        before you build the Trainer.
        """
        self.optimizer = self.optimizer_cls(tuple(parameters), **self.optimizer_kwargs)
        self.parameters = tuple(parameters_of(self))
        self._chooses_kernel = type(self.optimizer) in fusing.FUSABLE
        if self._chooses_kernel:
            fusing.prepare(self.optimizer, self.fused)

    def check_if_set(self) -> None:
        """Raise a RuntimeError if `set_parameters` has not been called yet."""
        if self.optimizer is None:
            raise RuntimeError(
                f'This {type(self).__name__} has no parameters yet. '
                'Give it to a Trainer, or call set_parameters.'
            )

    def clip_grad(self) -> torch.Tensor:
        """Clip the gradients and return their norm before clipping."""
        self.check_if_set()
        groups = self.optimizer.param_groups
        gradients = [x for group in groups for p in group['params'] if (x := p.grad) is not None]
        norm = _tensors.total_norm(gradients)
        limit = self.gradient_clipping
        if limit is None:
            return norm
        # On the CPU, read the norm and scale only if it is above the limit. On a GPU, reading it
        # would make the host wait, so always scale unless there is no limit.
        waits = devices.reads_asynchronously(norm)
        if limit < _NO_LIMIT if waits else limit < norm.item() + 1e-6 < math.inf:
            _tensors.scale_(gradients, (limit / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def step(self, closure: Callable[[], UserValue] | None = None) -> UserValue:
        """Update the parameters. `closure` is passed to the torch optimizer."""
        self.check_if_set()
        if self._chooses_kernel:
            is_plain = closure is None and self.fused is not False
            if is_plain and fusing.step_adam_directly(self.optimizer):
                return None
            fusing.choose(self.optimizer, self.fused, has_gradients=closure is None)
            if is_plain and fusing.step_adam_directly(self.optimizer):
                return None
        return self.optimizer.step() if closure is None else self.optimizer.step(closure)

    def zero_grad(self) -> None:
        """Set the gradients of all parameters to None."""
        self.check_if_set()
        self.optimizer.zero_grad()

    def to(self, device: Device) -> None:
        """Move the state to `device`. Step counts stay on the CPU if the optimizer needs that."""
        if device is None:
            return
        self.check_if_set()
        state_placement.move(self.optimizer, lambda value, parameter: value.to(device))
        fusing.forget(self.optimizer)

    def cpu(self) -> None:
        self.to('cpu')

    def cuda(self, device: int | None = None) -> None:
        self.to('cuda' if device is None else device)

    def state_dict(self) -> Checkpoint:
        self.check_if_set()
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        self.check_if_set()
        kernels = [group.get('fused') for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(state_dict)
        for group, fused in zip(self.optimizer.param_groups, kernels, strict=True):
            if 'fused' in group:  # keep this process's choice of kernel, not the checkpoint's
                group['fused'] = fused
        state_placement.place_counts(self.optimizer)
        fusing.forget(self.optimizer)


class Adam(Optimizer):
    """Wraps :class:`torch.optim.Adam`."""

    optimizer_cls: Untyped = optim.Adam

    def __init__(
        self,
        gradient_clipping: float | None = 1e10,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fused: bool | None = None,
        groups: Groups = None,
    ) -> None:
        options = {'betas': betas, 'eps': eps, 'weight_decay': weight_decay, 'amsgrad': amsgrad}
        super().__init__(gradient_clipping, lr=lr, **options, fused=fused, groups=groups)


class AdamW(Adam):
    """Wraps :class:`torch.optim.AdamW`."""

    optimizer_cls = optim.AdamW

    def __init__(
        self,
        gradient_clipping: float | None = 1e10,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        fused: bool | None = None,
        groups: Groups = None,
    ) -> None:
        super().__init__(gradient_clipping, lr, betas, eps, weight_decay, amsgrad, fused, groups)


class SGD(Optimizer):
    """Wraps :class:`torch.optim.SGD`."""

    optimizer_cls = optim.SGD

    def __init__(
        self,
        gradient_clipping: float | None = 1e10,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        fused: bool | None = None,
        groups: Groups = None,
    ) -> None:
        options = {'momentum': momentum, 'dampening': dampening, 'weight_decay': weight_decay}
        super().__init__(
            gradient_clipping, lr=lr, **options, nesterov=nesterov, fused=fused, groups=groups
        )


class Adadelta(Optimizer):
    """Wraps :class:`torch.optim.Adadelta`, which has no fused form."""

    optimizer_cls = optim.Adadelta

    def __init__(
        self,
        gradient_clipping: float | None = 1e10,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        fused: bool | None = None,
        groups: Groups = None,
    ) -> None:
        options = {'rho': rho, 'eps': eps, 'weight_decay': weight_decay}
        super().__init__(gradient_clipping, lr=lr, **options, fused=fused, groups=groups)


class Wrapped(Optimizer):
    """What `wrap` returns."""


def wrap(torch_optimizer: Untyped, gradient_clipping: float | None = None) -> Optimizer:
    """Return a wrapper that clips the gradients, and steps `torch_optimizer` as it was built."""
    if isinstance(torch_optimizer, type) or not hasattr(torch_optimizer, 'param_groups'):
        raise TypeError(
            f'torch_optimizer={torch_optimizer!r} is no torch optimizer. Give one that has its '
            'parameters, such as torch.optim.RAdam(model.parameters()).'
        )
    wrapper = Wrapped(gradient_clipping)
    wrapper.optimizer, wrapper.optimizer_cls = torch_optimizer, type(torch_optimizer)
    wrapper.parameters = tuple(parameters_of(wrapper))
    return wrapper


def group_entries(wrapper: Optimizer) -> list[Entry] | None:
    """Return the argument `groups`. A subclass may use that attribute for something else."""
    return getattr(wrapper, '_group_entries', None)


def parameters_of(wrapper: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in wrapper.optimizer.param_groups for parameter in group['params']]


def unique_parameters(optimizer: UserOptimizer) -> list[torch.Tensor]:
    """Return the parameters of a trainer's optimizers, each once."""
    return list({p: None for one in by_name(optimizer).values() for p in parameters_of(one)})


def outside_parameters(optimizer: UserOptimizer, model: torch.nn.Module) -> list[torch.Tensor]:
    """Return what the optimizers train besides the model, such as the scale of a loss."""
    own = set(model.parameters())
    return [parameter for parameter in unique_parameters(optimizer) if parameter not in own]


def by_name(optimizer: UserOptimizer) -> dict[str | None, Optimizer]:
    """Return a trainer's optimizers; a single one has the name None."""
    return optimizer if isinstance(optimizer, dict) else {None: optimizer}


def param_groups(optimizer: UserOptimizer) -> list[dict[str, UserValue]]:
    return [group for one in by_name(optimizer).values() for group in one.optimizer.param_groups]


def spelled_rates(optimizer: UserOptimizer) -> list[str]:
    """Return each group's rate for a message. transformers' Adafactor has the rate None."""
    return [f'{float(group["lr"] or 0):.6g}' for group in param_groups(optimizer)]


def scale_rates(optimizer: UserOptimizer, factor: float) -> None:
    """Multiply all learning rates, and those that schedulers keep in the groups, by `factor`."""
    for group in param_groups(optimizer):
        scale_group(group, factor)


def scale_group(group: dict[str, UserValue], factor: float) -> None:
    for key in ('lr', 'initial_lr', 'max_lr', 'min_lr'):
        if group.get(key) is not None:
            group[key] = group[key] * factor


def with_rates(summary: Summary, optimizer: UserOptimizer) -> Summary:
    """Add the learning rate of each group to the scalars of `summary`, and return it."""
    scalars = summary.setdefault('scalars', {})
    for name, wrapper in by_name(optimizer).items():
        for index, group in enumerate(wrapper.optimizer.param_groups):
            if group['lr'] is not None:
                scalars[_rate_key(name, index)] = group['lr']
    return summary


@functools.cache  # reusing the string saves hashing it in each update
def _rate_key(name: str | None, index: int) -> str:
    return f'lr/param_group_{index}' if name is None else f'lr/{name}/param_group_{index}'


def replace_parameters(wrapper: Optimizer, replacements: dict[torch.Tensor, torch.Tensor]) -> None:
    """Swap parameters inside the torch optimizer, whose state follows them."""
    state = wrapper.optimizer.state
    for group in wrapper.optimizer.param_groups:
        group['params'][:] = [replacements.get(old, old) for old in group['params']]
    for old in [old for old in state if old in replacements]:
        state[replacements[old]] = state.pop(old)
    wrapper.parameters = tuple(parameters_of(wrapper))
    fusing.forget(wrapper.optimizer)
