"""Subgraph generators: from node features [B, n, n] to an edge mask [B, n, n]."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from brainib_core.connectome.connectivity import edge_count
from brainib_core.connectome.graphs import to_square

EDGE_START = -2.0
"""The log-odds of keeping an edge before training: a sparse start, so that edges must earn their place."""
EDGE_GAIN = 5.0
"""Lets those log-odds cross the whole range within a few dozen rounds."""

_TINY = 1e-7  # Keeps a uniform draw of exactly 0 from giving infinite noise.
_NEVER = -1e9  # The log-probability of the padding that fills a last, shorter group.


def logistic_noise(shape: torch.Size, noise: torch.Generator) -> Tensor:
    """Draw the difference of two Gumbel variables, which is all that a choice between two depends on."""
    return torch.rand(shape, generator=noise, device=noise.device).logit_(_TINY)


def gumbel_noise(shape: torch.Size, noise: torch.Generator) -> Tensor:
    """Draw from Gumbel(0, 1) (equation 9)."""
    return torch.rand(shape, generator=noise, device=noise.device).clamp_min_(_TINY).log_().neg_().log_().neg_()


def _ungrouped(groups: Tensor, features: Tensor) -> Tensor:
    return groups.flatten(1)[:, : features[0].numel()].reshape(features.shape)


class GroupGenerator(nn.Module):
    """The paper's generator (equations 7 to 9): keep one of every K consecutive matrix entries.

    The mask is binary, and its gradient is the Gumbel-softmax's (straight through). Without noise each
    group keeps its most probable entry.
    """

    def __init__(self, regions: int, hidden: int, group_size: int, temperature: float) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(regions, hidden), nn.ReLU(), nn.Linear(hidden, regions))
        self.group_size = group_size
        self.temperature = temperature

    def forward(self, features: Tensor, noise: torch.Generator | None) -> Tensor:
        groups = self._groups(features)
        mask = self._one_of_two(groups, noise) if self.group_size == 2 else self._one_of_many(groups, noise)
        return _ungrouped(mask, features)

    def chances(self, features: Tensor) -> Tensor:
        """Return the probability with which training keeps each entry."""
        return _ungrouped(self._groups(features).softmax(dim=-1), features)

    def _groups(self, features: Tensor) -> Tensor:
        log_p = functional.logsigmoid(self.mlp(features).to(self.mlp[0].weight.dtype)).flatten(1)
        if padding := -log_p.shape[1] % self.group_size:
            log_p = functional.pad(log_p, (0, padding), value=_NEVER)
        return log_p.view(len(log_p), -1, self.group_size)

    def _one_of_many(self, groups: Tensor, noise: torch.Generator | None) -> Tensor:
        if noise is not None:
            groups = groups + gumbel_noise(groups.shape, noise)
        soft = torch.softmax(groups / self.temperature, dim=-1)
        hard = torch.zeros_like(soft).scatter_(-1, groups.argmax(dim=-1, keepdim=True), 1.0)
        return hard + (soft - soft.detach())

    def _one_of_two(self, groups: Tensor, noise: torch.Generator | None) -> Tensor:
        """The same distribution from half the draws, and without reductions over an axis of two."""
        first, second = groups.unbind(dim=-1)
        margin = first - second
        if noise is not None:
            margin = margin + logistic_noise(margin.shape, noise)
        soft = torch.sigmoid(margin / self.temperature)
        chosen = (margin >= 0) + (soft - soft.detach())
        return torch.stack([chosen, 1 - chosen], dim=-1)


class FactoredGenerator(nn.Module):
    """The federated generator. Its mask is S_ij = g(x_i) M_ij, and it returns the two factors.

    M [n, n] is symmetric and shared by all subjects: each edge is kept or dropped by its own two-way
    Gumbel-softmax. The gate g [B, n, 1] is an MLP of the subject's own features, as in equation 7.
    """

    def __init__(self, regions: int, hidden: int, temperature: float) -> None:
        super().__init__()
        self.edges = nn.Parameter(torch.zeros(edge_count(regions)))
        self.gate = nn.Sequential(nn.Linear(regions, hidden), nn.Tanh(), nn.Linear(hidden, 1), nn.Sigmoid())
        self.temperature = temperature

    def forward(self, features: Tensor, noise: torch.Generator | None) -> tuple[Tensor, Tensor]:
        log_odds = EDGE_START + EDGE_GAIN * self.edges
        if noise is None:  # Close to the mean of the noisy mask, on which the rest of the model was trained.
            edges = torch.sigmoid(log_odds / math.hypot(1, self.temperature))
        else:
            edges = torch.sigmoid((log_odds + logistic_noise(log_odds.shape, noise)) / self.temperature)
        return self.gate(features), to_square(edges, features.shape[-1])
