"""The product with a transposable 2:4 matrix on Sparse Tensor Cores, through PyTorch's cuSPARSELt calls."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# What PyTorch's SparseSemiStructuredTensorCUSPARSELT asks of the sides of half-precision operands.
SPARSE_MULTIPLE, DENSE_MULTIPLE = 16, 8
FIRST_CAPABILITY = (8, 0)


def is_eligible(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in (torch.float16, torch.bfloat16)


def has_tensor_cores(device: torch.device) -> bool:
    return (
        torch.backends.cusparselt.is_available()
        and torch.cuda.get_device_capability(device) >= FIRST_CAPABILITY
    )


@torch.library.custom_op("nmsparse::sparse_matmul", mutates_args=())
def sparse_matmul(x: Tensor, w: Tensor) -> Tensor:
    """x·wᵀ for matrices, where both w and wᵀ are 2:4 sparse."""
    if not has_tensor_cores(x.device):
        warnings.warn(
            "2:4 layers run as masked dense products: Sparse Tensor Cores need compute capability 8.0 and a "
            "PyTorch built with cuSPARSELt",
            stacklevel=1,
        )
        return x @ w.T
    if x.numel() == 0:
        return x.new_zeros(len(x), len(w))
    packed = torch._cslt_compress(_padded(w, SPARSE_MULTIPLE))
    y = torch._cslt_sparse_mm(packed, _padded(x, DENSE_MULTIPLE).T, transpose_result=True)
    return y[: len(x), : len(w)].contiguous()


@sparse_matmul.register_fake
def _product_shape(x: Tensor, w: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[0])


def _padded(matrix: Tensor, row_multiple: int) -> Tensor:
    rows, columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % SPARSE_MULTIPLE
    return (F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix).contiguous()


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (x, w), (need_dx, need_dw) = ctx.saved_tensors, ctx.needs_input_grad
    return sparse_matmul(dy, w.T) if need_dx else None, dy.T @ x if need_dw else None


sparse_matmul.register_autograd(_differentiate, setup_context=_save)
