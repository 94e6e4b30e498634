"""The graph isomorphism network (Xu et al. 2019; BrainIB, equation 3) on dense adjacency matrices."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class BatchNorm(nn.Module):
    """Batch normalisation over all the nodes of a batch, whose caller says which statistics to use."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, nodes: Tensor, training: bool, track: bool) -> Tensor:
        mean, variance = (self.running_mean, self.running_var) if track else (None, None)
        return functional.batch_norm(nodes, mean, variance, self.weight, self.bias, training)


class _Aggregate(torch.autograd.Function):
    """(keep I + A) h. Left to autograd, the first term alone takes three times the passes over memory."""

    @staticmethod
    def forward(ctx: Any, nodes: Tensor, adjacency: Tensor, keep: Tensor) -> Tensor:
        looped = adjacency.clone()
        looped.diagonal(dim1=1, dim2=2).add_(keep)
        ctx.save_for_backward(nodes, looped)
        return looped @ nodes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
        nodes, looped = ctx.saved_tensors
        for_nodes = looped.mT @ gradient if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return for_nodes, None, (gradient * nodes).sum()  # A dot product takes ten times as long in bf16.
        for_adjacency = gradient @ nodes.mT
        return for_nodes, for_adjacency, for_adjacency.diagonal(dim1=1, dim2=2).sum()


class SumLayer(nn.Module):
    """The paper's layer, MLP((1 + eps) h + A h), with batch normalisation and ReLU after both linear maps.

    Shapes: nodes [B, n, inputs] and adjacency [B, n, n] -> [B, n, hidden]. Row i of the adjacency lists
    whom node i hears from. The linear maps have no bias, which the normalisation would remove.
    """

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.eps = nn.Parameter(torch.zeros(()))
        self.first = nn.Linear(inputs, hidden, bias=False)
        self.first_norm = BatchNorm(hidden)
        self.second = nn.Linear(hidden, hidden, bias=False)
        self.second_norm = BatchNorm(hidden)

    def forward(self, nodes: Tensor, adjacency: Tensor, training: bool, track: bool) -> Tensor:
        hidden = _Aggregate.apply(nodes, adjacency, 1 + self.eps)  # type: ignore[no-untyped-call]
        hidden = self.first_norm(self.first(hidden.flatten(0, 1)), training, track).relu_()
        output: Tensor = self.second_norm(self.second(hidden), training, track).relu_()
        return output.view(*nodes.shape[:2], -1)


def fixed_gain(weight: Tensor) -> Tensor:
    """Scale each row to unit length, so that a linear map learns directions but cannot amplify."""
    return functional.normalize(weight, dim=1)


class MeanLayer(nn.Module):
    """The federated layer, MLP((1 + eps) h + A h / degree).

    The MLP's first map commutes with the aggregation, so the caller applies ``project`` first and the
    product with A is narrow. Shapes: projected [B, n, hidden], adjacency [B, n, n] and the weight of each
    node's incoming messages [B, n, 1] -> [B, n, hidden].
    """

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.eps = nn.Parameter(torch.zeros(()))
        self.project = nn.Linear(inputs, hidden, bias=False)
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.output = nn.Linear(hidden, hidden, bias=False)

    def forward(self, projected: Tensor, adjacency: Tensor, incoming: Tensor) -> Tensor:
        heard = (projected.mT @ adjacency.mT).mT  # Four times as fast on a CPU with the narrow side first.
        mixed = (1 + self.eps) * projected + incoming * heard + self.bias
        return functional.linear(mixed.relu(), fixed_gain(self.output.weight))
