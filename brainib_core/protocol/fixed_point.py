"""Sums in 64-bit fixed point: integers add exactly, so the order of the replies does not matter."""

import numpy as np
from numpy.typing import NDArray

MAX_SITES = 1_024


def encode(values: NDArray[np.float64], fraction_bits: int) -> NDArray[np.int64]:
    """Round to multiples of 2^-fraction_bits. A value that could overflow a sum is an error, never clipped."""
    scaled = values * 2.0**fraction_bits
    limit = 2.0**63 / MAX_SITES
    if not (-limit < scaled.min() and scaled.max() < limit):  # NaN fails both comparisons.
        raise OverflowError("A value is not finite, or too large for the study's fixed point.")
    return np.rint(scaled, out=scaled).astype(np.int64)


def decode(total: NDArray[np.int64], fraction_bits: int) -> NDArray[np.float64]:
    """Undo ``encode``, for one vector or a sum of them."""
    return np.multiply(total, 2.0**-fraction_bits, dtype=np.float64)
