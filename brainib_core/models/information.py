"""Matrix-based Renyi mutual information (BrainIB, equations 15 to 19)."""

import torch
from torch import Tensor

from brainib_core.models.matrix_power import matrix_power

ALPHA = 1.01
NEIGHBOURS = 10


def squared_distances(points: Tensor) -> Tensor:
    """Return all squared Euclidean distances: [..., B, d] -> [..., B, B]."""
    points = points - points.mean(dim=-2, keepdim=True)  # Less cancellation below.
    products = points @ points.mT
    norms = products.diagonal(dim1=-2, dim2=-1)
    return (norms.unsqueeze(-1) + norms.unsqueeze(-2) - 2 * products).clamp_min(0)


def kernel_width(squared: Tensor) -> Tensor:
    """Return sigma, the mean distance to the 10 nearest neighbours (all of them in a smaller batch).

    It is a bandwidth, so no gradient flows through it.
    """
    nearest = squared.detach().topk(min(NEIGHBOURS + 1, squared.shape[-1]), largest=False).values
    width = nearest[..., 1:].sqrt().mean(dim=(-2, -1))  # The nearest of all is the point itself.
    return width.where(width > 1e-12, 1.0)  # Identical points have the same kernel at any width.


def trace_by_eigenvalues(grams: Tensor) -> Tensor:
    """Return tr(A^alpha) for matrices [k, B, B]. The gradient, unlike an eigenvector's, is finite at repeated ones."""
    spectra: Tensor = torch.linalg.eigvalsh(grams).clamp_min(0)
    return spectra.pow(ALPHA).sum(dim=-1)


def trace_by_products(grams: Tensor) -> Tensor:
    """Return the same as <A, A^(alpha - 1)>, with the gradient alpha A^(alpha - 1)."""
    trace = (grams * matrix_power(grams.detach(), ALPHA - 1)).sum(dim=(-2, -1))
    return trace + (ALPHA - 1) * (trace - trace.detach())


def mutual_information(first: Tensor, second: Tensor) -> Tensor:
    """Return I(first; second) in bits for two embeddings [B, d] of the same subjects."""
    size = len(first)
    if size < 2:
        return first.new_zeros((), dtype=torch.float64)
    # Autocast leaves float64 alone, and eigenvalues near zero need the precision.
    squared = squared_distances(torch.stack([first, second]).double())
    kernels = torch.exp(squared / (-2 * kernel_width(squared).square())[:, None, None])
    # Each kernel's diagonal is 1, so its trace is the batch size.
    grams = torch.cat([kernels, (kernels[0] * kernels[1]).unsqueeze(0)]) / size
    power_trace = trace_by_products if grams.is_cuda else trace_by_eigenvalues
    entropy = power_trace(grams.nan_to_num()).log2() / (1 - ALPHA)
    return entropy[0] + entropy[1] - entropy[2]
