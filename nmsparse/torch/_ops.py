"""The Kronecker-sparse kernels as PyTorch operators, which autograd and ``torch.compile`` can see."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..kronecker import KSChain
from ..kronecker.patterns import matrix_shape


@torch.library.custom_op("nmsparse::ks_matmul", mutates_args=())
def ks_matmul(x: Tensor, factors: list[Tensor]) -> Tensor:
    """x·Kᵀ for the chain K of these factors, leftmost first."""
    return KSChain(factors).apply(x)


@torch.library.custom_op("nmsparse::ks_matmul_grad", mutates_args=())
def ks_matmul_grad(x: Tensor, factors: list[Tensor], dy: Tensor, needs: list[bool]) -> list[Tensor]:
    """Those of the gradients for ``[x, *factors]`` that ``needs`` asks for."""
    dx, dws = KSChain(factors).grad(x, dy, need_dx=needs[0], need_dw=needs[1:])
    return [gradient for gradient in (dx, *dws) if gradient is not None]


def refuse_forward_mode(*tensors: Tensor) -> None:
    """PyTorch gives a custom operator's result a tangent of zero, with no warning."""
    if any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError(
            "nmsparse's operators have no forward-mode derivative; use torch.autograd.grad"
        )


def autocast(*tensors: Tensor) -> list[Tensor]:
    """Cast the operands of a product as autocast does those of ``F.linear``."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    return [t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]


@ks_matmul.register_fake
def _product_shape(x: Tensor, factors: list[Tensor]) -> Tensor:
    # PyTorch comes here if any operand is on the meta device, and would hand back uninitialised memory.
    if any(w.device != x.device for w in factors):
        raise ValueError(
            f"x is on {x.device} and the factors on {factors[0].device}; move them to one device"
        )
    rows, columns = matrix_shape([w.shape for w in factors])
    if x.ndim == 0 or x.shape[-1] != columns:
        raise ValueError(f"x has shape {tuple(x.shape)}, but the factors need (..., {columns})")
    return x.new_empty((*x.shape[:-1], rows))


@ks_matmul_grad.register_fake
def _gradient_shapes(x: Tensor, factors: list[Tensor], dy: Tensor, needs: list[bool]) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip((x, *factors), needs, strict=True) if need]


def _spread(values: list[Tensor], needs: list[bool]) -> list[Any]:
    """Put None in the places that were not needed."""
    remaining = iter(values)
    return [next(remaining) if need else None for need in needs]


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, factors = inputs
    ctx.needs = [t.requires_grad for t in (x, *factors)]
    ctx.save_for_backward(x, *factors)


def _differentiate_product(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, *factors = ctx.saved_tensors
    dx, *dws = _spread(ks_matmul_grad(x, factors, dy, ctx.needs), ctx.needs)
    return dx, dws


def _save_gradient(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, factors, dy, ctx.needs = inputs
    ctx.save_for_backward(dy, x, *factors)


def _differentiate_gradient(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    """The product is linear in each operand, so a cotangent takes its operand's place in one more product."""
    dy, *operands = ctx.saved_tensors
    ddy, totals = torch.zeros_like(dy), [torch.zeros_like(t) for t in operands]
    for place, cotangent in enumerate(_spread(cotangents, ctx.needs)):
        if cotangent is None:
            continue
        x, *factors = (cotangent if i == place else t for i, t in enumerate(operands))
        others = [i != place for i in range(len(operands))]
        terms = _spread(ks_matmul_grad(x, factors, dy, others), others)
        totals = [total if term is None else total + term for total, term in zip(totals, terms, strict=True)]
        ddy = ddy + ks_matmul(x, factors)
    return totals[0], totals[1:], ddy, None


ks_matmul.register_autograd(_differentiate_product, setup_context=_save_product)
ks_matmul_grad.register_autograd(_differentiate_gradient, setup_context=_save_gradient)
