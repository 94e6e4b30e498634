"""``gin``, ``gcn``, ``gat`` and ``mlp``: an encoder for each view, whose embeddings merge through a ReLU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from brainib_core.models.base import dropout
from brainib_core.models.features import EIGENVECTORS, similarities
from brainib_core.models.graph_model import GraphModel, Graphs
from brainib_core.models.layers import GATLayer, GCNLayer, GINLayer, GraphLayer
from brainib_core.models.settings import MGINPaperSettings, MLPSettings, NetworkSettings

_HE_GAIN = 6**0.5
_LAYERS: dict[str, type[GraphLayer]] = {"gcn": GCNLayer, "gat": GATLayer}


class Encoder(nn.Module):
    """One view's graph layers and readout: [B, n, inputs] -> [B, embedding].

    ``sum`` joins the sums over nodes of the input and of every layer (MGIN, equations 2 and 3). ``flatten`` keeps
    each node of the last layer apart (Table 3).
    """

    def __init__(self, settings: NetworkSettings | MLPSettings, regions: int, inputs: int) -> None:
        super().__init__()
        self.layers, self.sums, widths = nn.ModuleList(), False, [inputs]
        if isinstance(settings, NetworkSettings):
            self.sums = settings.readout == "sum"
            for _ in range(settings.layers):
                widths.append(settings.hidden or regions)
                self.layers.append(_LAYERS.get(settings.name, GINLayer)(*widths[-2:]))
        self.embed = nn.Linear(sum(widths) if self.sums else regions * widths[-1], settings.embedding)
        self.literal = isinstance(settings, MGINPaperSettings)

    def forward(self, graphs: Graphs) -> Tensor:
        states = [graphs.nodes]
        for layer in self.layers:
            states.append(layer(states[-1], graphs.adjacency))
        if self.sums:
            joined = torch.cat([nodes.sum(dim=1) for nodes in states], dim=1)
            if not self.literal:  # Plain sums would start the log-odds in the tens.
                joined = joined * graphs.nodes.shape[1] ** -0.5
        elif self.layers and not self.literal:
            # What all nodes share makes every weight's gradient alike, and Adam's first steps then kill the ReLUs.
            joined = (states[-1] - states[-1].mean(dim=1, keepdim=True)).flatten(1)
        else:
            joined = states[-1].flatten(1)
        embedding: Tensor = self.embed(joined)
        return embedding


class Network(GraphModel):
    """The baselines, and the body of both MGINs."""

    replayable = True
    channels = 1
    """The number of features that a profile has for each other region."""

    def __init__(self, settings: NetworkSettings | MLPSettings, regions: Sequence[int]) -> None:
        super().__init__(regions)
        self.kind: str = settings.name
        self.dropout, self.weight_decay = settings.dropout, settings.weight_decay
        if isinstance(settings, NetworkSettings):
            self.node_features = settings.node_features
        widths = [
            {"profile": self.channels * count, "degree": 1, "eigenvectors": min(count, EIGENVECTORS)}[
                self.node_features
            ]
            for count in regions
        ]
        self.encoders = nn.ModuleList(Encoder(settings, *sizes) for sizes in zip(regions, widths, strict=True))
        self.classifier = nn.Linear(settings.embedding * len(regions), 1)

    @torch.no_grad()
    def initialize(self, noise: torch.Generator) -> None:
        """Widen the layers' start to He's. From PyTorch's, the signal fades with each map and decay does the rest."""
        super().initialize(noise)
        for name, weight in self.encoders.named_parameters() if self.kind != "mgin-paper" else ():
            if name.endswith(("project.weight", "output.weight")):
                weight.mul_(_HE_GAIN)

    def edge_weights(self, profiles: Tensor, density: float) -> Tensor:
        match self.kind:
            case "gcn":
                return GCNLayer.normalized(similarities(profiles, density))
            case "gat":
                return similarities(profiles, density).sign_()
            case "mgin-paper":
                return similarities(profiles, 1.0)
        return super().edge_weights(profiles, density)

    def classify(self, views: Sequence[Graphs], noise: torch.Generator | None) -> Tensor:
        merged = torch.cat([encode(graphs) for encode, graphs in zip(self.encoders, views, strict=True)], dim=1)
        merged = dropout(merged.to(self.classifier.weight.dtype).relu(), self.dropout, noise)
        return (merged * self.classifier.weight).sum(dim=1) + self.classifier.bias  # Out of autocast's reach.
