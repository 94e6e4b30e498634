"""Working through [subjects, edges] a slab at a time, so that no temporary array grows with the cohort.

The slabs follow from the shape alone, so a result never depends on the memory at hand.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

SLAB_VALUES = 1_000_000
_LANES = 128  # PyTorch adds a last few columns in another order, so those must be the same ones with and without slabs.


def row_slabs(rows: int, width: int) -> list[slice]:
    """Cut the rows of an array into slabs. There is always one."""
    return _slabs(rows, max(2, SLAB_VALUES // max(width, 1)))


def column_slabs(rows: int, width: int) -> list[slice]:
    """Cut its columns."""
    return _slabs(width, _LANES * max(1, SLAB_VALUES // (_LANES * max(rows, 1))))


def by_columns(reduce: Callable[..., ArrayLike], *arrays: Any) -> NDArray[Any]:
    """Reduce arrays or tensors of one shape to [..., edges], where each edge's result needs only its own column."""
    (rows, width), found = arrays[0].shape, np.empty(0)
    for slab in column_slabs(rows, width):
        part = np.asarray(reduce(*(array[:, slab] for array in arrays)))
        if not slab.start:  # Parts that waited in a list would keep malloc from reusing the slabs between them.
            found = np.empty((*part.shape[:-1], width), part.dtype)
        found[..., slab] = part
    return found


def _slabs(count: int, size: int) -> list[slice]:
    """The last takes the remainder: a lone row or column would be added up in another order."""
    return list(itertools.starmap(slice, itertools.pairwise([*range(0, max(count - size, 0) + 1, size), count])))
