"""``brainib-paper``: BrainIB as published (Zheng et al., section IV)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from brainib_core.connectome.graphs import strongest_edges, to_edges, to_square
from brainib_core.models.base import MaskedModel, Output, View, dropout, working_precision
from brainib_core.models.encoder import SumLayer
from brainib_core.models.generator import GroupGenerator
from brainib_core.models.information import mutual_information
from brainib_core.models.pooling import Pool
from brainib_core.models.settings import PaperSettings


class PaperBranch(nn.Module):
    """One view's subgraph generator and graph encoder."""

    def __init__(self, regions: int, settings: PaperSettings) -> None:
        super().__init__()
        self.generator = GroupGenerator(regions, settings.generator_hidden, settings.group_size, settings.temperature)
        inputs = [regions] + [settings.hidden] * (settings.layers - 1)
        self.layers = nn.ModuleList(SumLayer(width, settings.hidden) for width in inputs)
        self.pool = Pool(settings.pooling, settings.hidden, settings.pooled)

    def encode(self, nodes: Tensor, adjacency: Tensor, *, training: bool, track: bool) -> Tensor:
        """Return the graph embedding of equation 12."""
        for layer in self.layers:
            nodes = layer(nodes, adjacency, training, track)
        embedding: Tensor = self.pool(nodes)
        return embedding

    def forward(self, view: View, noise: torch.Generator | None) -> tuple[Tensor, Tensor | None]:
        """Return Z_sub and, in training, Z."""
        features = working_precision(view[0])
        adjacency = view[1].to(features.dtype)
        kept = adjacency * self.generator(features, noise).to(features.dtype)
        training = noise is not None
        subgraph = self.encode(features, kept, training=training, track=True)
        # Predictions use subgraphs only, so whole graphs stay out of the running statistics.
        return subgraph, self.encode(features, adjacency, training=True, track=False) if training else None


class PaperBrainIB(MaskedModel):
    """A classifier of Z_sub, trained with the penalty beta I(Z, Z_sub) (equation 20)."""

    replayable = True

    def __init__(self, settings: PaperSettings, regions: Sequence[int]) -> None:
        super().__init__()
        self.settings = settings
        self.beta = settings.beta
        branches = [PaperBranch(count, settings) for count in regions]
        self.branches = nn.ModuleList(branches)
        self.classifier = nn.Linear(sum(branch.pool.width for branch in branches), 1)

    def graph(self, connectivity: NDArray[np.float32], regions: int, density: float) -> View:
        return (to_square(torch.from_numpy(strongest_edges(connectivity, density)).byte(), regions),)

    def view(self, index: int, features: Tensor, graph: View) -> View:
        return to_square(features.nan_to_num(), graph[0].shape[1]), *graph

    def forward(self, views: Sequence[View], noise: torch.Generator | None = None) -> Output:
        pairs = [branch(view, noise) for branch, view in zip(self.branches, views, strict=True)]
        subgraph = torch.cat([pair[0] for pair in pairs], dim=1).to(self.classifier.weight.dtype)
        with torch.autocast(subgraph.device.type, enabled=False):
            logits = self.classifier(dropout(subgraph, self.settings.dropout, noise)).squeeze(1)
        if noise is None:
            return Output(logits, logits.new_zeros(()))
        return Output(logits, mutual_information(torch.cat([pair[1] for pair in pairs], dim=1), subgraph))

    def keeping(self, view: View, keep: Tensor) -> View:
        square = to_square(keep, view[0].shape[1])
        return view[0] * square, view[1] * square

    def masks(self, views: Sequence[View]) -> list[Tensor]:
        masks = []
        for branch, (features, _) in zip(self.branches, views, strict=True):
            assert isinstance(branch, PaperBranch)
            masks.append(to_edges(branch.generator.chances(features)))
        return masks

    def decay(self, parameter: str, subjects: int) -> float:
        return self.settings.weight_decay
