"""Brain graphs as dense tensors (BrainIB, section IV-A)."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brainib_core.connectome.connectivity import edge_positions


def strongest_edges(edges: NDArray[np.float32], density: float) -> NDArray[np.bool_]:
    """Flag each subject's top ``density`` of all region pairs by absolute value.

    A missing edge is never chosen. Edges tied with the weakest chosen one are kept with it, so the graph
    does not depend on the order of the regions.
    """
    strength = np.nan_to_num(np.abs(edges), nan=0.0, copy=False)
    kept = max(1, round(density * edges.shape[-1]))
    threshold = np.partition(strength, -kept, axis=-1)[..., -kept, None]
    chosen: NDArray[np.bool_] = (strength >= threshold) & (strength > 0)
    return chosen


@cache
def _positions(regions: int, device: torch.device) -> Tensor:
    return torch.from_numpy(edge_positions(regions)).to(device)


def to_square(edges: Tensor, regions: int) -> Tensor:
    """Turn edges [..., E] into symmetric matrices [..., n, n] with a zero diagonal."""
    upper = edges.new_zeros((*edges.shape[:-1], regions * regions))
    upper = upper.index_copy_(-1, _positions(regions, edges.device), edges).view(*edges.shape[:-1], regions, regions)
    return upper + upper.mT


def to_edges(matrices: Tensor) -> Tensor:
    """Turn matrices [..., n, n] into edges [..., E], each the mean of its two directions."""
    return (matrices + matrices.mT).flatten(-2)[..., _positions(matrices.shape[-1], matrices.device)] / 2
