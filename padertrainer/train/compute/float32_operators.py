"""Making the operators that work under the CPU's autocast work under CUDA's.

The CPU's autocast casts their 16-bit arguments up. CUDA's refuses `binary_cross_entropy`, and hands
the others to kernels that lack 16 bits. Each gets an autocast kernel here, so no other operator
becomes slower.
"""

import functools
import warnings
from collections.abc import Callable

import torch

from padertrainer._types import Untyped

#: Pooling, padding and `cross_entropy` are left out, as CUDA has them in 16 bits.
IN_FLOAT32 = (
    'binary_cross_entropy', 'ctc_loss.IntList', 'ctc_loss.Tensor',
    'multilabel_margin_loss_forward',
    'stft', 'stft.center', 'polar', 'view_as_complex',
    'fft_fft', 'fft_fft2', 'fft_fftn', 'fft_ifft', 'fft_ifft2', 'fft_ifftn', 'fft_hfft',
    'fft_rfft', 'fft_rfft2', 'fft_rfftn', 'fft_irfft', 'fft_irfft2', 'fft_irfftn', 'fft_ihfft',
    'linalg_cholesky', 'linalg_cholesky_ex', 'linalg_cond', 'linalg_cond.p_str', 'linalg_eig',
    'linalg_eigh', 'linalg_eigvals', 'linalg_eigvalsh', 'linalg_householder_product', 'linalg_inv',
    'linalg_inv_ex', 'linalg_lstsq', 'linalg_matrix_rank', 'linalg_matrix_rank.atol_rtol_float',
    'linalg_matrix_rank.atol_rtol_tensor', 'linalg_matrix_rank.tol_tensor', 'linalg_qr',
    'linalg_solve', 'linalg_svd', 'linalg_svdvals', 'linalg_tensorinv', 'linalg_tensorsolve',
    '_lu_with_info', 'cholesky', 'cholesky_inverse', 'cholesky_solve', 'geqrf', 'inverse',
    'lu_solve', 'orgqr', 'ormqr', 'pinverse', 'qr', 'svd', 'trace', 'triangular_solve',
    'quantile', 'quantile.scalar', 'nanquantile', 'nanquantile.scalar',
    'fake_quantize_per_tensor_affine', 'grid_sampler_2d', 'grid_sampler_3d',
)  # fmt: skip
#: These have kernels for 16 bits, but refuse them together with float32.
IN_FLOAT32_IF_MIXED = ('index_copy',)


@functools.cache  # the kernels last as long as the library object does
def register() -> torch.library.Library:
    """Register the kernels, once and for the rest of the process."""
    library = torch.library.Library('aten', 'IMPL')
    call = torch.compiler.disable(_call)  # or it would be compiled by itself after a graph break
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # that the kernel of binary_cross_entropy is replaced
        for name in (*IN_FLOAT32, *IN_FLOAT32_IF_MIXED):
            base, _, overload = name.partition('.')
            operator = getattr(getattr(torch.ops.aten, base, None), overload or 'default', None)
            if operator is not None:  # torch has deprecated some of them
                kernel = functools.partial(call, operator, name in IN_FLOAT32_IF_MIXED)
                library.impl(name, kernel, 'AutocastCUDA')
    return library


def _call(
    operator: Callable[..., Untyped], only_if_mixed: bool, /, *args: Untyped, **kwargs: Untyped
) -> Untyped:
    with torch.autocast('cuda', enabled=False):
        if not only_if_mixed or any(getattr(x, 'dtype', None) is torch.float32 for x in args):
            args, kwargs = tuple(map(_widened, args)), {k: _widened(x) for k, x in kwargs.items()}
        return operator(*args, **kwargs)


def _widened(value: Untyped) -> Untyped:
    is_narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_narrow else value
