"""Each edge's difference between the classes within a site, adjusted for covariates, from observed values only."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def _rests_on_a_group(contrast: NDArray[np.float64], min_group: int) -> bool:
    """Say whether nobody has more of its sum of squares than one of ``min_group`` has of a plain mean's.

    Otherwise the sum that it weighs would be little more than those few subjects' connectomes.
    """
    squares = np.square(contrast)
    return bool(squares.sum() > 1e-12 and squares.max() * min_group <= squares.sum() * (1 + 1e-9))


def fit_covariates(covariates: NDArray[np.float64], min_group: int) -> NDArray[np.float64]:
    """Return each covariate's two bounds, centre and scale [4, kinds], or NaN if it would single subjects out."""
    transform = np.full((4, covariates.shape[1]), np.nan)
    for column, own in zip(covariates.T, transform.T, strict=True):
        values = column[np.isfinite(column)]
        while len(values) - np.unique(values, return_counts=True)[1].max(initial=0) >= min_group:
            deviations = values - values.mean()
            if _rests_on_a_group(deviations, min_group):
                own[:] = values.min(), values.max(), values.mean(), np.linalg.norm(deviations)
                break
            rest = values[values != values[np.abs(deviations).argmax()]]
            values = values.clip(rest.min(), rest.max())  # The most extreme value moves to the next one.
    return transform


def centred_covariates(covariates: NDArray[np.float64], transform: NDArray[np.float64]) -> NDArray[np.float64]:
    """Clip, centre and scale covariates [subjects, kinds] as ``fit_covariates`` found.

    A missing value becomes the mean: leaving that subject out of one sum would expose them by subtraction.
    """
    lowest, highest, centre, scale = transform
    return np.asarray(np.nan_to_num((covariates.clip(lowest, highest) - centre) / scale))


def usable_covariates(covariates: NDArray[np.float64], min_group: int) -> NDArray[np.float64]:
    """Centre a site's covariates [subjects, kinds], with zeros for one that would single subjects out."""
    return centred_covariates(covariates, fit_covariates(covariates, min_group))


def effect_sums(edges: Tensor, labels: Tensor, covariates: Tensor, min_group: int) -> Tensor:
    """Return W b, W^2 Var(b) and W for each edge [3, E], or zeros where it cannot be estimated.

    b is the label's least-squares coefficient, and its variance is that under no effect. W is the label's residual
    sum of squares over the whole site, so summed over sites, b is the pooled coefficient with site-specific
    covariate slopes. W is the same for every edge: a weight from each edge's own subjects would give away, by
    subtraction, the class of a subject who lacks a region.
    """
    design = torch.cat([covariates.new_ones((len(labels), 1)), covariates], dim=1)
    target, sums = labels.to(design), design.new_zeros((3, edges.shape[1]))
    weight = _residuals(design, target[:, None])[0].square().sum()
    _, first, kinds = np.unique(np.packbits(edges.isfinite().numpy(), axis=0), True, True, axis=1)
    for kind, example in enumerate(first.tolist()):  # The edges that the same subjects have.
        rows, columns = edges[:, example].isfinite(), torch.from_numpy(np.flatnonzero(kinds == kind))
        if min(int(labels[rows].sum()), int((~labels[rows]).sum())) < min_group:
            continue
        residuals, freedom = _residuals(design[rows], torch.cat([target[rows, None], edges[:, columns][rows]], dim=1))
        contrast, values = residuals[:, 0], residuals[:, 1:]
        spread = contrast.square().sum()
        if _rests_on_a_group(contrast.numpy(), min_group):
            sums[0, columns] = weight * (contrast @ values) / spread
            sums[1, columns] = weight**2 * values.square().sum(dim=0) / (freedom * spread)
            sums[2, columns] = weight
    return sums


def _residuals(design: Tensor, values: Tensor) -> tuple[Tensor, int]:
    basis, sizes, _ = torch.linalg.svd(design, full_matrices=False)
    basis = basis[:, sizes > 1e-8]
    return values - basis @ (basis.T @ values), len(design) - basis.shape[1]
