"""Dense graph layers for MGIN and the baselines: nodes [B, n, inputs], adjacency [B, n, n] -> [B, n, hidden].

Each projects first. That commutes with the aggregation, and makes the product with the adjacency narrow.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class GraphLayer(nn.Module):
    """What the three kinds share."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, hidden, bias=False)
        self.bias = nn.Parameter(torch.zeros(hidden))


def _heard(adjacency: Tensor, nodes: Tensor) -> Tensor:
    return (nodes.mT @ adjacency.mT).mT  # Several times as fast on a CPU with the narrow side first.


class GINLayer(GraphLayer):
    """MLP((1 + eps) h + A h) (Xu et al. 2019; MGIN, equation 1), with a ReLU after both linear maps."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, hidden)
        self.eps = nn.Parameter(torch.zeros(()))
        self.output = nn.Linear(hidden, hidden)

    def forward(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        projected = self.project(nodes)
        mixed = (1 + self.eps) * projected + _heard(adjacency, projected) + self.bias
        return functional.relu(self.output(mixed.relu_()))


class GCNLayer(GraphLayer):
    """ReLU(A h W + b) (Kipf and Welling 2017), where A is already ``normalized``."""

    @staticmethod
    def normalized(weights: Tensor) -> Tensor:
        """Return D^-1/2 (A + I) D^-1/2."""
        looped = weights + torch.eye(weights.shape[-1])
        scale = looped.sum(dim=-1, keepdim=True).rsqrt()
        return looped * scale * scale.mT

    def forward(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        return functional.relu(_heard(adjacency, self.project(nodes)) + self.bias)


class GATLayer(GraphLayer):
    """One attention head over each node and its neighbours (Velickovic et al. 2018). A's entries scale messages."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, hidden)
        self.attention = nn.Linear(hidden, 2, bias=False)

    def forward(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        projected = self.project(nodes)
        target, source = self.attention(projected).unbind(dim=-1)
        looped = adjacency + torch.eye(nodes.shape[1], dtype=adjacency.dtype, device=adjacency.device)
        scores = functional.leaky_relu_(target.unsqueeze(-1) + source.unsqueeze(-2), 0.2)
        shares = (scores + (looped.detach().sign() - 1) * 1e4).softmax(dim=-1)
        return functional.relu(_heard(shares * looped, projected) + self.bias)
