"""Running a model's own code to give values to the tensors that it has on the meta device."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode  # documented under this private name

from padertrainer import _ranks, _tensors
from padertrainer._nested import leaves
from padertrainer._types import Untyped

#: A parameter with fewer elements stays whole on each rank until all have their values.
SMALLEST_SPLIT = 100_000


def initializers(
    module: nn.Module, blank: Collection[Tensor]
) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    """Yield `init_weights`, or else `reset_parameters` after the children's, as constructors do."""
    if not any(tensor in blank for _, tensor in named_tensors(module)):
        return
    if callable(method := getattr(module, 'init_weights', None)):
        for part in module.modules():  # transformers would skip the modules that it has marked
            vars(part).pop('_is_hf_initialized', None)
        yield module, method
        return
    for child in module.children():
        yield from initializers(child, blank)
    for name in ('reset_parameters', '_reset_parameters'):  # torch's attention has the latter
        if callable(method := getattr(module, name, None)):
            yield module, method
            return


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield parameters, buffers, and the plain attributes that no parameter is the source of."""
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)
    for name, value in list(vars(module).items()):
        is_derived = hasattr(module, f'{name}_orig') or hasattr(module, f'{name}_g')
        if isinstance(value, Tensor) and not is_derived:
            yield name, value


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules():
        for name, tensor in own_tensors(module):
            yield f'{prefix}.{name}'.lstrip('.'), tensor


def _mark(tensor: Tensor) -> int:
    """Return the byte that fills a tensor without values. In floats it gives NaN."""
    return 0xFF if tensor.is_floating_point() or tensor.is_complex() else 0xA5


def mark_as_unset(tensor: Tensor) -> None:
    storage: Untyped = tensor.untyped_storage()
    storage.fill_(_mark(tensor))


def is_unset(values: Tensor, is_parameter: bool) -> bool:
    """A buffer may hold a NaN on purpose, so it counts only if nothing was written to it."""
    if is_parameter and _tensors.can_be_infinite(values):
        return not _tensors.is_finite(values) and bool(values.isnan().any())
    content = values.reshape(-1).view(torch.uint8)
    return content.numel() > 0 and bool((content == _mark(values)).all())


class OneAtATime(TorchDispatchMode):
    """Keeps only those of `parameters` whole that the present operation uses.

    Of the others, each rank keeps its rows. All ranks must run the same code with the same random
    numbers. They then get the values that one process would, whatever that code does.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self._by_storage = {p.untyped_storage(): p.detach() for p in parameters}
        self._rows: dict[torch.UntypedStorage, Tensor] = {}
        self._whole: list[torch.UntypedStorage] = []

    def __torch_dispatch__(
        self,
        func: Callable[..., Untyped],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Untyped:
        tensors = [x for _, x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        used = [x.untyped_storage() for x in tensors if _tensors.is_dense(x)]
        if used := [storage for storage in dict.fromkeys(used) if storage in self._by_storage]:
            self._keep_whole(used)
        return func(*args, **(kwargs or {}))

    def _keep_whole(self, used: list[torch.UntypedStorage]) -> None:
        for storage in self._whole:
            if storage not in used and storage.resizable():  # it is not once numpy has seen it
                self._rows[storage] = _tensors.own_rows(self._by_storage[storage]).clone()
                storage.resize_(0)
        for storage in used:
            if not storage.nbytes():
                self._assemble(self._by_storage[storage], self._rows.pop(storage, None))
        self._whole = used

    def _assemble(self, tensor: Tensor, rows: Tensor | None) -> None:
        tensor.untyped_storage().resize_(tensor.nbytes)
        if rows is None:
            return mark_as_unset(tensor)
        _tensors.own_rows(tensor).copy_(rows)
        with _ranks.communicating() as group:
            for rank, part in enumerate(tensor.chunk(_ranks.world_size())):
                torch.distributed.broadcast(part.view(torch.uint8), rank, group)

    def take_rows(self, parameter: Tensor) -> Tensor:
        """Called after the block. Return this rank's rows of any parameter, and free the rest."""
        storage = parameter.untyped_storage()
        if storage in self._by_storage and storage not in self._rows:
            self._keep_whole([storage])
            self._keep_whole([])
        if storage in self._rows:
            return self._rows[storage]
        return _tensors.own_rows(parameter.detach()).clone(memory_format=torch.contiguous_format)
