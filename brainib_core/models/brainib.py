"""``brainib``: the paper's three modules, changed so that they learn when federated (docs/models.md)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from brainib_core.connectome.connectivity import edge_count
from brainib_core.connectome.graphs import strongest_edges, to_edges, to_square
from brainib_core.models.base import MaskedModel, Output, View, dropout, working_precision
from brainib_core.models.encoder import MeanLayer, fixed_gain
from brainib_core.models.features import scaled_profiles, values_and_sizes
from brainib_core.models.generator import FactoredGenerator
from brainib_core.models.information import mutual_information
from brainib_core.models.pooling import Pool
from brainib_core.models.settings import BrainIBSettings, Extras

READOUT_GAIN = 6.0
"""Makes up for the mask, which starts by passing about a ninth of each edge."""

MODULE_GAIN = 11.0
"""The same for the modules, so that their squares start with a spread of about 0.1 in the score."""

# The inverse prior variance of the parameters that memorise subjects unless they are held near zero.
_TIGHT_PRIOR = 100.0


class Encoded(NamedTuple):
    """A view's share of the parts that are sums over its nodes [B], Z_sub and, in training, Z."""

    parts: dict[str, Tensor]
    subgraph: Tensor | None = None
    graph: Tensor | None = None


def _with_degree(adjacency: Tensor) -> View:
    precision = torch.promote_types(adjacency.dtype, torch.float32)
    return adjacency, adjacency.sum(dim=-1, keepdim=True, dtype=precision).clamp_min(1)


class Branch(nn.Module):
    """One view's subgraph generator, graph encoder, and readouts.

    ``members`` has pairs of modules: soft sets of regions. How strongly each pair is connected is a sum over the
    masked edges, and the score has those sums' squares, half of them negated. A difference of squares is a product,
    so this is the part that sees two connections which matter only together.
    """

    def __init__(self, regions: int, settings: BrainIBSettings, readout_scale: float) -> None:
        super().__init__()
        self.generator = FactoredGenerator(regions, settings.generator_hidden, settings.temperature)
        self.first = MeanLayer(2 * regions, settings.hidden)
        self.deeper = nn.ModuleList(MeanLayer(settings.hidden, settings.hidden) for _ in range(settings.layers - 1))
        self.pool = Pool(settings.pooling, settings.hidden, settings.pooled)
        self.readout = nn.Parameter(torch.zeros(edge_count(regions)))
        self.sizes = nn.Parameter(torch.zeros(edge_count(regions))) if settings.size_variance else None
        self.members = nn.Parameter(torch.zeros(2, settings.modules, regions)) if settings.modules else None
        self.settings = settings
        self.readout_scale = readout_scale
        self.width = self.pool.width + settings.hidden

    def encode(self, projected: Tensor, adjacency: Tensor, incoming: Tensor) -> Tensor:
        """Return the graph embedding: the pooled nodes, and their mean, which learns from the first round."""
        nodes = self.first(projected, adjacency, incoming)
        for layer in self.deeper:
            assert isinstance(layer, MeanLayer)
            nodes = layer(layer.project(nodes), adjacency, incoming)
        pooled = self.pool(nodes).to(self.readout.dtype)
        if self.pool.kind == "second-order":
            pooled = pooled / nodes.shape[1]
        return torch.cat([pooled, nodes.mean(dim=1, dtype=pooled.dtype)], dim=1)

    def mask(self, values: Tensor, noise: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Return the mask's two factors. Without a mask they stay near where they start."""
        if self.settings.mask:
            factors: tuple[Tensor, Tensor] = self.generator(values, noise)
            return factors
        regions = values.shape[1]
        return values.new_full((len(values), regions, 1), 0.5), to_square(torch.full_like(self.readout, 0.2), regions)

    def forward(self, view: View, noise: torch.Generator | None) -> Encoded:
        features = working_precision(view[0])  # [B, n, 2n]
        regions, project, exact = features.shape[1], self.first.project.weight, self.readout.dtype
        gate, edges = self.mask(features[..., :regions], noise)

        # (X * S) W without ever building X * S: the mask's shared factor goes into a copy of W for each
        # node, the gate scales the result, and the readouts ride along as further rows of W.
        maps = self._maps(regions)
        weights = torch.cat(list(maps.values()), dim=1) * edges.repeat(1, 2).unsqueeze(1)  # [n, rows, 2n]
        product = (weights @ features.permute(1, 2, 0)).permute(2, 0, 1).contiguous() * gate
        rows = dict(zip(maps, product.split([own.shape[1] for own in maps.values()], dim=-1), strict=True))
        parts = {name: own.sum(dim=(1, 2), dtype=exact) for name, own in rows.items() if name in ("readout", "sizes")}
        if "modules" in rows and self.members is not None:
            links = (rows["modules"].to(exact) * fixed_gain(self.members[1]).T).sum(dim=1)
            raising, lowering = links.square().tensor_split(2, dim=1)
            parts["modules"] = (raising.sum(dim=1) - lowering.sum(dim=1)) * (MODULE_GAIN / links.shape[1])
        if "messages" not in rows:
            return Encoded(parts)
        adjacency, degree = view[1].to(features.dtype), view[2]
        # The mask learns from the features. Its gradient through the adjacency would take two fifths of a step.
        subgraph = self.encode(rows["messages"], adjacency * edges.detach().to(features.dtype), gate / degree)
        if noise is None or not self.settings.beta:
            return Encoded(parts, subgraph)
        with torch.no_grad():  # Z is what the subgraph is to forget, so it is a fixed reference.
            projected = (project @ features.flatten(0, 1).T).T.unflatten(0, (-1, regions))
            return Encoded(parts, subgraph, self.encode(projected, adjacency, 1 / degree))

    def _maps(self, regions: int) -> dict[str, Tensor]:
        """Return each part's weights on every node's values and sizes: [n, rows, 2n]."""
        maps = {
            "messages": self.first.project.weight.expand(regions, -1, -1),
            "readout": functional.pad(to_square(self.readout * self.readout_scale, regions), (0, regions))[:, None],
        }
        if self.sizes is not None:
            maps["sizes"] = functional.pad(to_square(self.sizes * self.readout_scale, regions), (regions, 0))[:, None]
        if self.members is not None:
            maps["modules"] = functional.pad(fixed_gain(self.members[0]), (0, regions)).expand(regions, -1, -1)
        return {name: own for name, own in maps.items() if name in self.settings.parts}


class BrainIB(MaskedModel):
    """A strongly regularised linear readout of the masked edges, and a graph branch for what that cannot see."""

    stacks = replayable = True

    def __init__(self, settings: BrainIBSettings, regions: Sequence[int]) -> None:
        super().__init__()
        self.settings = settings
        self.beta = settings.beta
        readout_scale = READOUT_GAIN / math.sqrt(sum(map(edge_count, regions)))
        branches = [Branch(count, settings, readout_scale) for count in regions]
        self.branches = nn.ModuleList(branches)
        self.classifier = nn.Linear(sum(branch.width for branch in branches), 1)
        self.intercepts: nn.Parameter | None = None

    def extend(self, extras: Extras) -> None:
        """Parts that are each fitted to the labels need an intercept each."""
        super().extend(extras)
        if extras.parts > 1:
            self.intercepts = nn.Parameter(torch.zeros(extras.parts - 1))

    @torch.no_grad()
    def initialize(self, noise: torch.Generator) -> None:
        super().initialize(noise)
        for branch in self.branches:
            assert isinstance(branch, Branch)
            branch.readout.normal_(std=0.03, generator=noise)
            branch.first.project.weight.mul_(0.1)  # The graph branch starts near zero.
            if branch.sizes is not None:
                branch.sizes.normal_(std=0.03, generator=noise)
            if branch.members is not None:
                branch.members.normal_(std=0.3 * branch.members.shape[-1] ** -0.5, generator=noise)

    def graph(self, connectivity: NDArray[np.float32], regions: int, density: float) -> View:
        return _with_degree(to_square(torch.from_numpy(strongest_edges(connectivity, density)).byte(), regions))

    def view(self, index: int, features: Tensor, graph: View) -> View:
        return values_and_sizes(features, graph[0].shape[1]), *graph

    def keeping(self, view: View, keep: Tensor) -> View:
        square = to_square(keep, view[0].shape[1])
        return scaled_profiles(view[0], square), *_with_degree(view[1] * square)

    def masks(self, views: Sequence[View]) -> list[Tensor]:
        masks = []
        for branch, (nodes, *_) in zip(self.branches, views, strict=True):
            assert isinstance(branch, Branch)
            gate, edges = branch.mask(nodes[..., : nodes.shape[1]], None)
            masks.append(to_edges(gate * edges))
        return masks

    def without_graph(self, views: Sequence[View]) -> Tensor:
        readout: Tensor = self(views).parts[:1]
        return self.fitted.score(readout * self.settings.linear_readout)

    def forward(self, views: Sequence[View], noise: torch.Generator | None = None) -> Output:
        encoded: list[Encoded] = [branch(view, noise) for branch, view in zip(self.branches, views, strict=True)]
        found = {name: torch.stack([own.parts[name] for own in encoded]).sum(dim=0) for name in encoded[0].parts}
        information = self.classifier.bias.new_zeros(())
        if subgraphs := [own.subgraph for own in encoded if own.subgraph is not None]:
            subgraph = torch.cat(subgraphs, dim=1)
            direction = self.settings.graph_weight * fixed_gain(self.classifier.weight)
            found["messages"] = (dropout(subgraph, self.settings.dropout, noise) * direction).sum(dim=1)
            if graphs := [own.graph for own in encoded if own.graph is not None]:
                information = mutual_information(torch.cat(graphs, dim=1), subgraph)
        intercepts = functional.pad(self.classifier.bias, (0, len(found) - 1))
        if self.intercepts is not None:
            intercepts = torch.cat([self.classifier.bias, self.intercepts])
        parts = torch.stack([found[name] for name in self.settings.parts]) + intercepts[:, None]
        return Output(parts.sum(dim=0), information, parts)

    def decay(self, parameter: str, subjects: int) -> float:
        """Each penalty is a Gaussian prior, so it weighs less in a larger study."""
        if parameter.startswith("classifier") or parameter.endswith(("intercepts", "output.weight", "members")):
            return 0.0  # The intercepts, and maps whose gain is fixed.
        if parameter.endswith("sizes"):
            return 1 / (self.settings.size_variance * subjects)
        if parameter.endswith("readout"):
            return 1 / (self.settings.prior_variance * subjects)
        if parameter.endswith("generator.edges"):
            return 1 / subjects
        tight = "generator.gate" in parameter or parameter.endswith("eps")
        return (_TIGHT_PRIOR if tight else self.settings.graph_decay) / subjects
