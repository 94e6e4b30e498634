"""The matrix square root of each subject's correlations."""

import numpy as np
import torch
from numpy.typing import NDArray

from brainib_core.connectome.graphs import to_edges, to_square

_VALUES_AT_ONCE = 500_000


def matrix_roots(
    edges: NDArray[np.float32], regions: int, out: NDArray[np.float32] | None = None
) -> NDArray[np.float32]:
    """From Fisher z [subjects, edges] to the same entries of R^(1/2). A missing edge counts as 0, and stays missing.

    The root shrinks the few large modes, such as the global signal, that make all edges rise and fall together. Unlike
    the tangent space it needs no reference and no shrinkage. A negative eigenvalue, which a thresholded or partial
    correlation matrix can have, keeps its sign.
    """
    roots, size = np.empty_like(edges) if out is None else out, max(1, _VALUES_AT_ONCE // regions**2)
    for start in range(0, len(edges), size):
        rows = slice(start, start + size)
        correlations = torch.from_numpy(edges[rows].astype(np.float64)).tanh_().nan_to_num_()
        values, vectors = torch.linalg.eigh(to_square(correlations, regions) + torch.eye(regions))
        scaled = vectors * values.abs().sqrt_().copysign_(values).unsqueeze(1)
        roots[rows] = np.where(np.isnan(edges[rows]), np.nan, to_edges(scaled @ vectors.mT).numpy())
    return roots
