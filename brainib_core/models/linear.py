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

    def decay(self, parameter: str, subjects: int) -> float:
        return len(self.weight) / (self.settings.prior_variance * subjects) if parameter == "weight" else 0.0

    @torch.no_grad()
    def add_gradient(self, views: Sequence[View], labels: Tensor, noise: torch.Generator, *, bf16: bool) -> Tensor:
        """The closed form, in float32 whatever the hardware: the solver needs exact gradients."""
        logits, information = self.forward(views)
        residual = logits.sigmoid() - labels
        assert self.weight.grad is not None
        assert self.bias.grad is not None
        for (edges,), gradient in zip(views, self.weight.grad.split(self.edges), strict=True):
            gradient.addmv_(edges.T, residual)
        self.bias.grad += residual.sum()
        error = functional.binary_cross_entropy_with_logits(logits.double(), labels.double(), reduction="sum")
        return torch.stack([error, information.double()])
