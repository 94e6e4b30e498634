"""``linear`` and ``svm``: L2-regularised linear classifiers of the edges."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from brainib_core.connectome.connectivity import edge_count
from brainib_core.models.base import MaskedModel, Output, View
from brainib_core.models.settings import LinearSettings

Products = Callable[[Sequence[Tensor]], list[Tensor]]
"""From each view's weights [jobs, edges] to what that view adds to the log-odds [jobs, subjects]."""


class Linear(MaskedModel):
    """scikit-learn's ``LogisticRegression`` with C = prior_variance / edges, or nearly its ``LinearSVC`` with C / 8.

    The latter's squared hinge is smoothed, and its score is twice its margin. The loss then has about the logistic
    loss's slope and curvature at 0, so the scores read as log-odds.
    """

    def __init__(self, settings: LinearSettings, regions: Sequence[int]) -> None:
        super().__init__()
        self.settings = settings
        self.edges = [edge_count(count) for count in regions]
        self.weight = nn.Parameter(torch.zeros(sum(self.edges)))
        self.bias = nn.Parameter(torch.zeros(()))

    def initialize(self, noise: torch.Generator) -> None:
        # Folds that started alike would expose a site's first gradient by subtraction.
        nn.init.normal_(self.weight, std=len(self.weight) ** -0.5, generator=noise)

    def graph(self, connectivity: NDArray[np.float32], regions: int, density: float) -> View:
        return ()

    def view(self, index: int, features: Tensor, graph: View) -> View:
        return (features.nan_to_num(),)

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

    def decay(self, parameter: str, subjects: float) -> float:
        return len(self.weight) / (self.settings.prior_variance * subjects) if parameter == "weight" else 0.0

    def products(self, views: Sequence[View]) -> Products:
        """Return the function that multiplies many jobs' weights by these subjects' features."""
        return lambda weights: [part @ edges.T for (edges,), part in zip(views, weights, strict=True)]

    def contributions(
        self, states: Tensor, products: Products, labels: Tensor, members: Tensor, sizes: Sequence[float]
    ) -> Tensor:
        """Return ``training.local.contribution``'s gradient pass for many jobs' weights [J, P] in two products.

        ``members`` [J, n] flags whom each job trains on, and ``sizes`` are the jobs' subjects over their strengths.
        It is in float32 whatever the hardware, because the solver needs exact gradients.
        """
        states = states[:, : len(self.weight) + 1]
        weights = [part.detach().requires_grad_() for part in states[:, :-1].split(self.edges, dim=1)]
        logits = sum(products(weights), states[:, -1:])
        signs = 1 - 2 * labels
        against = logits.detach().double() * signs
        if self.settings.name == "svm":
            # With a true hinge, three gradients on a line would cancel everyone but whoever crossed the margin.
            shortfall = functional.softplus(against + 2) * members
            errors, slopes = shortfall.square() / 8, shortfall * (against + 2).sigmoid() / 4
        else:
            errors, slopes = functional.softplus(against) * members, against.sigmoid() * members
        count = members.sum(dim=1, keepdim=True).clamp_min(1)
        error, residual = errors.sum(dim=1, keepdim=True) / count, (slopes * signs / count).to(logits)
        decays = torch.tensor([[self.decay("weight", size)] for size in sizes], dtype=states.dtype)
        shrink = states[:, :-1] * decays.to(states.device, non_blocking=True)
        penalty = (shrink * states[:, :-1]).sum(dim=1, keepdim=True, dtype=torch.float64) / 2
        shrink += torch.cat(torch.autograd.grad(logits, weights, residual), dim=1)
        return torch.cat([error, torch.zeros_like(error), penalty, shrink, residual.sum(dim=1, keepdim=True)], dim=1)
