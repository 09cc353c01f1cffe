"""What modules return: tensors, perhaps nested in tuples and mappings."""

from typing import Any

import torch

from ...torch._compat import tree_leaves, tree_map_only

_TOLERANCE = 1e-4  # of the largest value: the same operations run, though a GPU may add in another order


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nest) if torch.is_tensor(leaf)]


def copied(tensors: Any) -> Any:
    """A nest of tensors that the model may write to."""
    return tree_map_only(torch.Tensor, torch.clone, tensors)


def agree(found: Any, expected: Any) -> bool:
    """Whether two nests hold the same tensors, but for rounding."""
    ours, theirs = tensors_in(found), tensors_in(expected)
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if found.shape != expected.shape or not expected.is_floating_point() or not expected.numel():
        return found.cpu().equal(expected.cpu())
    margin = _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found.to(expected.device), expected, 0, margin, equal_nan=True)
