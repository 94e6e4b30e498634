"""``linear``: L2-regularised logistic regression on the edges."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from brainib_core.connectome.connectivity import edge_count
from brainib_core.models.base import Model, Output, View
from brainib_core.models.settings import LinearSettings


class Linear(Model):
    """scikit-learn's logistic regression with C = prior_variance / edges, on all views' edges."""

    def __init__(self, settings: LinearSettings, regions: Sequence[int]) -> None:
        super().__init__()
        self.settings = settings
        self.edges = [edge_count(count) for count in regions]
        self.weight = nn.Parameter(torch.zeros(sum(self.edges)))
        self.bias = nn.Parameter(torch.zeros(()))

    def initialize(self, noise: torch.Generator) -> None:
        # Folds that started alike would expose a site's first gradient by subtraction.
        nn.init.normal_(self.weight, std=len(self.weight) ** -0.5, generator=noise)

    def prepare(
        self, features: NDArray[np.float32], connectivity: NDArray[np.float32], regions: int, density: float
    ) -> View:
        return (torch.from_numpy(features),)

    def forward(self, views: Sequence[View], noise: torch.Generator | None = None) -> Output:
        logits: Tensor = self.bias
        with torch.autocast(self.weight.device.type, enabled=False):
            for (edges,), weight in zip(views, self.weight.split(self.edges), strict=True):
                logits = torch.addmv(logits, edges, weight)
        return Output(logits, logits.new_zeros(()))

    def keeping(self, view: View, keep: Tensor) -> View:
        return (view[0] * keep,)

    def masks(self, views: Sequence[View]) -> list[Tensor]:
        """It has none, so each weight's size, relative to the largest, stands in."""
        sizes = functional.normalize(self.weight.abs(), p=torch.inf, dim=0)
        return [part.expand_as(edges) for (edges,), part in zip(views, sizes.split(self.edges), strict=True)]

    def decay(self, parameter: str, subjects: int) -> float:
        return len(self.weight) / (self.settings.prior_variance * subjects) if parameter == "weight" else 0.0

    def contributions(self, states: Tensor, views: Sequence[View], labels: Tensor, job_sizes: Sequence[int]) -> Tensor:
        """Return ``training.local.contribution``'s gradient pass for many jobs' weights [J, P] in two products.

        It is in float32 whatever the hardware, because the solver needs exact gradients.
        """
        weights, logits, count = states[:, :-1], states[:, -1:], max(len(labels), 1)
        for (edges,), part in zip(views, weights.split(self.edges, dim=1), strict=True):
            logits = logits + part @ edges.T
        error = functional.softplus(logits.double() * (1 - 2 * labels)).sum(dim=1, keepdim=True) / count
        residual = (logits.sigmoid() - labels) / count
        shrink = weights * weights.new_tensor([[self.decay("weight", size)] for size in job_sizes])
        penalty = (shrink * weights).sum(dim=1, keepdim=True, dtype=torch.float64) / 2
        for (edges,), part in zip(views, shrink.split(self.edges, dim=1), strict=True):
            part.addmm_(residual, edges)
        return torch.cat([error, torch.zeros_like(error), penalty, shrink, residual.sum(dim=1, keepdim=True)], dim=1)
