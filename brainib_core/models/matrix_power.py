"""A small power of a matrix from products alone. On CUDA, eigenvalues make the host wait, and cannot be replayed.

For 0 < p < 1, x^p = p / Gamma(1 - p) times the integral of (1 - exp(-t x)) t^-p over log t. The trapezoid rule with t
doubling is within 1e-8 of it for p = 0.01, and each exp(-t A) is then the square of the one before.
"""

import math
from functools import cache

import torch
from torch import Tensor

_FIRST, _DOUBLINGS = 1 / 16, 30
_DEGREE = 4  # Of the Taylor series of exp(-t A), up to the first t.


@cache
def _coefficients(power: float, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return those of I, A, A^2 ... in the first exponential and in the result, and of each exponential in it."""
    first = power * math.log(2) / math.gamma(1 - power) * _FIRST**-power
    series = [(-_FIRST) ** order / math.factorial(order) for order in range(_DEGREE + 1)]
    # The nodes below the first, and the ones of all the others, are geometric series.
    rest = [-first * term / (2 ** (order - power) - 1) for order, term in enumerate(series)]
    rest[0] = first / (1 - 2**-power)
    weights = [-first * 2 ** (-power * step) for step in range(_DOUBLINGS + 1)]
    joined = torch.tensor(series + rest + weights, dtype=torch.float64).to(device, non_blocking=True)
    return joined[: len(series)], joined[len(series) : -len(weights)], joined[-len(weights) :]


def matrix_power(matrices: Tensor, power: float) -> Tensor:
    """Return A^power for symmetric float64 matrices [k, n, n] with eigenvalues from 0 to 1.

    Eigenvalues below about 1e-8 count as that.
    """
    size = matrices.shape[-1]
    series, rest, weights = (own[:, None, None, None] for own in _coefficients(power, matrices.device))
    powers = [torch.eye(size, dtype=matrices.dtype, device=matrices.device).expand_as(matrices), matrices]
    while len(powers) <= _DEGREE:
        powers.append(powers[-1].bmm(matrices))
    terms = torch.stack(powers)
    squares = [(series * terms).sum(dim=0)]
    for _ in range(_DOUBLINGS):
        squares.append(squares[-1].bmm(squares[-1]))
    exponentials = torch.stack(squares)
    # An eigenvalue that rounding took below 0 explodes once t resolves it, and nothing finer is known then.
    sound = exponentials.diagonal(dim1=-2, dim2=-1).sum(dim=-1)[..., None, None] < 2 * size
    return (rest * terms).sum(dim=0) + (weights * exponentials.where(sound, 0.0)).sum(dim=0)
