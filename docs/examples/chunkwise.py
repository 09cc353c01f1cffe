"""Gated linear attention (GLA) and Mamba-2's state-space dual (SSD), by recurrence and chunk by chunk.

Both keep a matrix state for each head: S ← diag(exp g)·S + kᵀv, and o = qS, with log-gates g ≤ 0. GLA (Yang
et al. 2024, arXiv:2312.06635) has a gate for each key channel. SSD (Dao and Gu 2024, arXiv:2405.21060) has
one for each head, and its heads share q and k, which it calls C and B.

Tensors are (batch, heads, time, channels). The chunkwise forms exponentiate only differences of cumulative
gates that are ≤ 0, so no gate can make them overflow.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

PAIRWISE_TOKENS = 4


def recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    """The definition of both, one token at a time."""
    state, outputs = q.new_zeros(()), []
    for t in range(q.shape[2]):
        state = g[:, :, t, :, None].exp() * state + k[:, :, t, :, None] * v[:, :, t, None, :]
        outputs.append(q[:, :, t, None, :] @ state)
    return torch.cat(outputs, dim=2)


def chunkwise_gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, chunk: int = 64) -> Tensor:
    """The recurrence for gates with the shape of k."""
    length = q.shape[2]
    q, k, v, g = (_chunks(t, chunk) for t in (q, k, v, g))
    decay = g.cumsum(dim=-2)
    total = decay[..., -1:, :]
    within = _gla_scores(q, k, decay) @ v
    states = _states_before((k * (total - decay).exp()).mT @ v, total.mT.exp())
    return (within + (q * decay.exp()) @ states).flatten(2, 3)[:, :, :length]


def chunkwise_ssd(c: Tensor, b: Tensor, x: Tensor, g: Tensor, chunk: int = 32) -> Tensor:
    """The recurrence for gates with one channel, and c and b with one head."""
    length = x.shape[2]
    c, b, x, g = (_chunks(t, chunk) for t in (c, b, x, g))
    decay = g.cumsum(dim=-2)
    total = decay[..., -1:, :]
    diagonal_blocks = ((c @ b.mT).tril() * (decay - decay.mT).tril().exp()) @ x
    chunk_states = b.mT @ (x * (total - decay).exp())
    states = _states_before(chunk_states, total.exp())
    return (diagonal_blocks + (c @ states) * decay.exp()).flatten(2, 3)[:, :, :length]


def _chunks(t: Tensor, chunk: int) -> Tensor:
    """Split time into (chunks, chunk). Padding comes last, so no real token sees it."""
    padding = -t.shape[2] % chunk
    return (F.pad(t, (0, 0, 0, padding)) if padding else t.contiguous()).unflatten(2, (-1, chunk))


def _states_before(updates: Tensor, gates: Tensor) -> Tensor:
    """The recurrence between chunks: the state with which each one starts."""
    steps = list(zip(updates.unbind(2), gates.unbind(2), strict=True))
    states = [torch.zeros_like(steps[0][0])]
    for update, gate in steps[:-1]:
        states.append(torch.addcmul(update, gate, states[-1]))
    return torch.stack(states, dim=2)


def _gla_scores(q: Tensor, k: Tensor, decay: Tensor) -> Tensor:
    """Σ q[i]·k[j]·exp(decay[i] − decay[j]) over channels, for j ≤ i within a chunk.

    Between the two halves of a chunk, the decay splits at the middle into two factors ≤ 1, which makes
    those scores a matrix product. Each half is then split in the same way.
    """
    tokens = q.shape[-2]
    if tokens <= PAIRWISE_TOKENS or tokens % 2:
        gates = (decay.unsqueeze(-2) - decay.unsqueeze(-3)).clamp(max=0).exp()
        return (q.unsqueeze(-2) * k.unsqueeze(-3) * gates).sum(dim=-1).tril()
    halves = [t.unflatten(-2, (2, tokens // 2)) for t in (q, k, decay)]
    (_, late_q), (early_k, _), (early, late) = (t.unbind(-3) for t in halves)
    middle = early[..., -1:, :].detach()  # It cancels in the product.
    across = (late_q * (late - middle).exp()) @ (early_k * (middle - early).exp()).mT
    first, second = _gla_scores(*halves).unbind(-3)
    return torch.cat([F.pad(first, (0, tokens // 2)), torch.cat([across, second], dim=-1)], dim=-2)
