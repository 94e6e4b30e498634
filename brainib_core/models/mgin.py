"""``mgin-paper`` and ``mgin``: a graph isomorphism network for each task (Patel et al. 2024; docs/models.md)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from brainib_core.connectome.connectivity import edge_count
from brainib_core.connectome.graphs import side_by_side, to_square
from brainib_core.models.base import View
from brainib_core.models.box_cox import BoxCox
from brainib_core.models.features import values_and_sizes
from brainib_core.models.graph_model import Graphs
from brainib_core.models.network import Network
from brainib_core.models.settings import MGINPaperSettings, MGINSettings


class PaperMGIN(Network):
    """Box-Cox transformed absolute correlations on a complete graph, weighted by cosine similarity."""

    def __init__(self, settings: MGINPaperSettings, regions: Sequence[int]) -> None:
        super().__init__(settings, regions)
        self.transforms = nn.ModuleList(BoxCox(count) for count in regions if self.node_features == "profile")

    def profiles(self, index: int, features: Tensor) -> Tensor:
        transformed: Tensor = self.transforms[index](self._sizes(index, features))
        return transformed

    def terms(self, index: int, edges: Tensor) -> Tensor:
        """Return a batch's terms of the likelihood of each feature's power, as sums over its subjects."""
        return BoxCox.terms(self._sizes(index, edges)).sum(dim=0) / self.regions[index]

    def fit(self, terms: NDArray[np.float64]) -> None:
        """Set the transforms from all views' summed terms, side by side."""
        for transform, own in zip(self.transforms, np.split(terms, np.cumsum(self.regions)[:-1], axis=1), strict=True):
            assert isinstance(transform, BoxCox)
            transform.fit(own)

    def _sizes(self, index: int, features: Tensor) -> Tensor:
        """The diagonal counts as missing."""
        square = to_square(features.tanh().abs_(), self.regions[index])
        square.diagonal(dim1=1, dim2=2).fill_(math.nan)
        return square


class MGIN(Network):
    """The network, plus a strongly regularised linear readout of its input: layer 0 of the paper's equation 3."""

    channels = 2

    def __init__(self, settings: MGINSettings, regions: Sequence[int]) -> None:
        super().__init__(settings, regions)
        self.settings = settings
        read = [edge_count(count) for count in regions if self.node_features == "profile"]
        self.values = nn.ParameterList(torch.zeros(count) for count in read)
        self.sizes = nn.ParameterList(torch.zeros(count) for count in read)
        self.intercept = nn.Parameter(torch.zeros(()))
        # Each weight has a standard normal prior, and meets its edge twice in a matrix.
        variances = (settings.prior_variance, settings.size_variance)
        self.scales = [math.sqrt(variance / max(sum(read), 1)) / 2 for variance in variances]

    @torch.no_grad()
    def initialize(self, noise: torch.Generator) -> None:
        super().initialize(noise)
        for weights in (*self.values, *self.sizes):  # Small: 40 rounds leave most of it in place, as noise.
            weights.normal_(std=0.003, generator=noise)

    def profiles(self, index: int, features: Tensor) -> Tensor:
        return values_and_sizes(features, self.regions[index])

    def without_graph(self, views: Sequence[View]) -> Tensor:
        return self.fitted.score(self._readout(views)[None])

    def _readout(self, views: Sequence[View]) -> Tensor:
        logits = self.intercept.expand(len(views[0][0]))
        for view, *weights in zip(views, self.values, self.sizes, strict=False):
            scaled = [part * scale for part, scale in zip(weights, self.scales, strict=True)]
            with torch.autocast(logits.device.type, enabled=False):
                logits = torch.addmv(logits, view[0].flatten(1), side_by_side(scaled, view[0].shape[1]).flatten())
        return logits

    def classify(self, views: Sequence[Graphs], noise: torch.Generator | None) -> Tensor:
        return self._readout(views) + self.settings.graph_weight * super().classify(views, noise)

    def decay(self, parameter: str, subjects: int) -> float:
        if parameter == "intercept":
            return 0.0
        return 1 / subjects if parameter.startswith(("values", "sizes")) else self.weight_decay
