"""The rules of cuDNN's recurrent layers, after torch's cudnn/RNN.cpp and cudnn/AutocastRNN.cpp.

- Under autocast they take and give fp16, whichever dtype autocast has.
- Otherwise input, state and weights need one dtype. The state must be contiguous.
- They have no backward pass in eval mode.
- `flatten_parameters` points the weights into one new buffer. Scattered weights cause a warning.

With `torch.backends.cudnn.enabled = False`, only the rule about one dtype holds.
"""

import functools
import sys
import warnings

import torch
from torch.backends.cudnn import rnn

from tests.simulated_gpu import operators


class _Moved(torch.autograd.Function):
    """A copy between the card and the host for which nobody waits."""

    @staticmethod
    def forward(context, tensor, device):
        context.source = tensor.device
        return operators.alias(tensor, device).clone()

    @staticmethod
    def backward(context, gradient):
        return operators.alias(gradient, context.source).clone(), None


def _refuse_backward(gradient):
    raise RuntimeError('cudnn RNN backward can only be called in training mode')


def _warn_of_scattered_weights():
    frame, level = sys._getframe(), 1
    while frame.f_globals['__name__'] == __name__:
        frame, level = frame.f_back, level + 1
    message = 'RNN module weights are not part of single contiguous chunk of memory.'
    warnings.warn(message, stacklevel=level)


def _recurrent(operator, *args):
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, args, strict=True))
    device, uses_cudnn = args[0].device, torch.backends.cudnn.enabled
    states = given['hx'] if isinstance(given['hx'], list) else [given['hx']]
    dtypes = {x.dtype for x in (args[0], *states, *given['params'])}
    if torch.is_autocast_enabled('cuda'):
        dtypes = {torch.float16 if uses_cudnn else torch.get_autocast_dtype('cuda')}
    elif uses_cudnn and len({x.untyped_storage().data_ptr() for x in given['params']}) > 1:
        _warn_of_scattered_weights()
    if len(dtypes) > 1:
        raise RuntimeError(f'Input and parameter tensors are not the same dtype, found {dtypes}')
    if uses_cudnn and not all(state.is_contiguous() for state in states):
        raise RuntimeError('rnn: hx is not contiguous')
    (dtype,) = dtypes

    def to_host(tensor):
        if not tensor.is_floating_point():  # the batch sizes of a packed sequence
            return tensor
        if tensor.device != device:
            raise RuntimeError('Input and parameter tensors are not at the same device')
        sums = torch.promote_types(dtype, torch.float32)
        return _Moved.apply(tensor.to(dtype).to(sums), operators.CPU)

    on_host = operators.each(to_host, args)
    results = operators.with_generator_of(device, lambda: operator(*on_host))
    results = tuple(_Moved.apply(result, device).to(dtype) for result in results)
    for result in results:
        if uses_cudnn and not given['train'] and result.requires_grad:
            result.register_hook(_refuse_backward)
    return results


def _flatten(weights, *layout):
    buffer = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, buffer.split([x.numel() for x in weights]), strict=True):
        weight.set_(part.view_as(weight))


def register(aten):
    for name in ('lstm', 'gru', 'rnn_tanh', 'rnn_relu'):
        for overload in ('input', 'data'):
            kernel = functools.partial(_recurrent, getattr(getattr(torch.ops.aten, name), overload))
            for key in ('AutogradCUDA', 'CUDA'):  # inference mode skips the first
                aten.impl(f'{name}.{overload}', kernel, key)
    # cuDNN takes CTC only for special lengths and dtypes. torch's own kernel takes the rest.
    for name in ('_use_cudnn_ctc_loss', '_use_miopen_ctc_loss'):
        for overload in ('', '.Tensor'):
            aten.impl(name + overload, lambda *_: False, 'CUDA')
    # With these, torch's own `flatten_parameters` runs to its end.
    torch.backends.cudnn.is_acceptable = lambda x: x.is_cuda and torch.backends.cudnn.enabled
    torch._use_cudnn_rnn_flatten_weight = lambda: True
    torch._cudnn_rnn_flatten_weight = _flatten
    rnn.get_cudnn_mode = lambda mode: mode
