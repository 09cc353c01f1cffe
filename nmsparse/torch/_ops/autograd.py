"""A kernel as a product that autograd and ``torch.compile`` can see, and that is cheap without them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from .._compat import is_traced


def _needs_dispatcher(x: Tensor, others: Sequence[Tensor]) -> bool:
    if is_traced() or (type(x) is not Tensor and type(x) is not Parameter) or x.is_meta:
        return True
    for tensor in others:
        if (type(tensor) is not Parameter and type(tensor) is not Tensor) or tensor.is_meta:
            return True
    return False


def is_exporting_onnx() -> bool:
    return is_traced() and torch.onnx.is_in_onnx_export()


def refuse_forward_mode(*tensors: Tensor) -> None:
    """PyTorch gives a custom operator's result a tangent of zero, with no warning."""
    if any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError(
            "nmsparse's operators have no forward-mode derivative; use torch.autograd.grad"
        )


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """Cast the operands of a product as autocast does those of ``F.linear``."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]


class Product:
    """A product that is linear in x and in each of its weights, with derivatives of every order.

    It is registered as the operators ``nmsparse::NAME`` and ``nmsparse::NAME_grad``. Their dispatch costs
    ten times a small product, so a call on plain tensors that nothing traces goes straight to their kernels.

    Parameters
    ----------
    arguments : str
        The schema of the weights, as a list, and of any constants that follow them.
    multiply : (x, weights, *constants) -> y
    differentiate : (x, weights, *constants, dy, needs) -> gradients
        Those of the gradients for ``[x, *weights]`` that ``needs`` asks for, in that order.
    standard : (x, weights, *constants) -> y
        The product in PyTorch's own operators, for ONNX.
    shape : (weights, *constants) -> (out, in)
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        multiply: Callable[..., Tensor],
        differentiate: Callable[..., list[Tensor]],
        standard: Callable[..., Tensor],
        shape: Callable[..., tuple[int, int]],
    ) -> None:
        self.multiply, self._differentiate, self._shape = multiply, differentiate, shape
        self._standard = standard
        self._operator = operator(name, f"(Tensor x, {arguments}) -> Tensor", multiply)
        self._operator.register_fake(self._empty_product)
        self._operator.register_autograd(self._first_derivative, setup_context=_save_product)
        self._grad_operator = operator(
            f"{name}_grad", f"(Tensor x, {arguments}, Tensor dy, bool[] needs) -> Tensor[]", differentiate
        )
        self._grad_operator.register_fake(_empty_gradients)
        self._grad_operator.register_autograd(self._second_derivative, setup_context=_save_gradients)

    def __call__(self, x: Tensor, weights: Sequence[Tensor], *constants: Any) -> Tensor:
        if _needs_dispatcher(x, weights):
            if is_exporting_onnx():
                return self._standard(x, weights, *constants)
            refuse_forward_mode(x, *weights)
            return self._operator(x, list(weights), *constants)
        if torch.is_grad_enabled() and (x.requires_grad or any(w.requires_grad for w in weights)):
            return _record(self, constants, x, *weights)
        return self.multiply(x, weights, *constants)

    def gradients(
        self, operands: Sequence[Tensor], constants: Sequence[Any], dy: Tensor, needs: Sequence[bool]
    ) -> list[Any]:
        """The gradient for each of ``[x, *weights]``, or None where it is not needed."""
        x, *weights = operands
        is_seen = torch.is_grad_enabled() or _needs_dispatcher(dy, operands)
        differentiate = self._grad_operator if is_seen else self._differentiate
        return _spread(differentiate(x, weights, *constants, dy, list(needs)), needs)

    def _empty_product(self, x: Tensor, weights: list[Tensor], *constants: Any) -> Tensor:
        # PyTorch comes here if any operand is on the meta device, and would hand back uninitialised memory.
        for other in (*weights, *constants):
            if isinstance(other, Tensor) and other.device != x.device:
                raise ValueError(
                    f"x is on {x.device} and the weights on {other.device}; move them to one device"
                )
        rows, columns = self._shape(weights, *constants)
        if x.ndim == 0 or x.shape[-1] != columns:
            raise ValueError(f"x has shape {tuple(x.shape)}, but the weights need (..., {columns})")
        return x.new_empty((*x.shape[:-1], rows))

    def _first_derivative(self, ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        dx, *dws = self.gradients(ctx.saved_tensors, ctx.constants, dy, ctx.needs)
        return dx, dws, *(None for _ in ctx.constants)

    def _second_derivative(self, ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
        """By linearity, a cotangent takes its operand's place in one more product."""
        dy, *operands = ctx.saved_tensors
        ddy, totals = torch.zeros_like(dy), [torch.zeros_like(t) for t in operands]
        for place, cotangent in enumerate(_spread(cotangents, ctx.needs)):
            if cotangent is None:
                continue
            replaced = [cotangent if i == place else t for i, t in enumerate(operands)]
            terms = self.gradients(replaced, ctx.constants, dy, [i != place for i in range(len(operands))])
            totals = [t if term is None else t + term for t, term in zip(totals, terms, strict=True)]
            ddy = ddy + self(replaced[0], replaced[1:], *ctx.constants)
        return totals[0], totals[1:], *(None for _ in ctx.constants), ddy, None


def operator(name: str, schema: str, kernel: Callable[..., Any]) -> Any:
    """Register a kernel as the operator ``nmsparse::NAME``."""
    return torch.library.custom_op(f"nmsparse::{name}", kernel, mutates_args=(), schema=schema)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Product, constants: Sequence[Any], *operands: Tensor) -> Tensor:
        ctx.product, ctx.constants = product, constants
        ctx.save_for_backward(*operands)
        return product.multiply(operands[0], operands[1:], *constants)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad[2:]
        return None, None, *ctx.product.gradients(ctx.saved_tensors, ctx.constants, dy, needs)


# Function.apply less its Python prelude, which prepares for the transforms that go to the operator instead.
_record = super(torch.autograd.Function, _Recorded).apply


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, *ctx.constants = inputs
    ctx.needs = [t.requires_grad for t in (x, *weights)]
    ctx.save_for_backward(x, *weights)


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weights, *ctx.constants, dy, ctx.needs = inputs
    ctx.save_for_backward(dy, x, *weights)


def _empty_gradients(x: Tensor, weights: list[Tensor], *others: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip((x, *weights), others[-1], strict=True) if need]


def _spread(values: list[Tensor], needs: Sequence[bool]) -> list[Any]:
    """Put None in the places that were not needed."""
    remaining = iter(values)
    return [next(remaining) if need else None for need in needs]
