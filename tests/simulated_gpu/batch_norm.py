"""The five kernels of `SyncBatchNorm`, which torch has only for CUDA."""

import torch


def _sum(x):
    return x.sum([0, *range(2, x.ndim)])


def _along(x, *channels):
    return [one.view(-1, *[1] * (x.ndim - 2)) for one in channels]


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, inverses, running_mean, running_var, momentum, eps, counts
):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, inverse, eps):
    scale = inverse if weight is None else inverse * weight
    scale, shift = _along(x, scale, (0 if bias is None else bias) - mean * scale)
    return (x * scale + shift).to(x.dtype)


def batch_norm_backward_reduce(gradient, x, mean, inverse, weight, *wanted):
    plain, centred = _sum(gradient.float()), _sum(gradient * (x - _along(x, mean)[0]))
    return plain, centred, centred * inverse, plain.clone()


def batch_norm_backward_elemt(gradient, x, mean, inverse, weight, plain, centred, counts):
    scale, total = inverse if weight is None else inverse * weight, counts.sum()
    mean, scale, shift, slope = _along(x, mean, scale, plain / total, centred * inverse**2 / total)
    return ((gradient - shift - (x - mean) * slope) * scale).to(x.dtype)


KERNELS = {name: x for name, x in globals().items() if name.startswith('batch_norm_')}
