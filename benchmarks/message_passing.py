"""BrainIB in plain PyTorch Geometric: the tests' oracle and the step benchmark's baseline.

It is written from the paper and shares no code with the package. Its parameters carry the same names as the
dense model's apart from the renaming in ``load_dense``.
"""

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MessagePassing, global_add_pool, global_max_pool, global_mean_pool
from torch_geometric.typing import OptTensor
from torch_geometric.utils import to_dense_batch


def as_batch(features: Tensor, adjacency: Tensor) -> Batch:
    graphs = [Data(x=x, edge_index=a.nonzero().T) for x, a in zip(features, adjacency, strict=True)]
    return Batch.from_data_list(graphs)


class MaskedGIN(MessagePassing):
    """Equation 3, with a weight on each edge so that the mask gets a gradient."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(aggr="add")
        self.eps = nn.Parameter(torch.zeros(()))
        self.first, self.first_norm = nn.Linear(inputs, hidden, bias=False), nn.BatchNorm1d(hidden)
        self.second, self.second_norm = nn.Linear(hidden, hidden, bias=False), nn.BatchNorm1d(hidden)

    def forward(self, x: Tensor, edge_index: Tensor, weight: OptTensor) -> Tensor:
        x = (1 + self.eps) * x + self.propagate(edge_index, x=x, weight=weight)
        x = self.first_norm(self.first(x)).relu()
        return self.second_norm(self.second(x)).relu()

    def message(self, x_j: Tensor, weight: OptTensor) -> Tensor:
        return x_j if weight is None else x_j * weight.unsqueeze(1)


def renyi_information(first: Tensor, second: Tensor, alpha: float = 1.01) -> Tensor:
    """Equations 15 to 19."""

    def gram(z: Tensor) -> Tensor:
        squared = (z.unsqueeze(0) - z.unsqueeze(1)).square().sum(dim=-1).double()
        sigma = squared.detach().sqrt().sort(dim=1).values[:, 1:11].mean()
        return torch.exp(-squared / (2 * sigma**2))

    def entropy(kernel: Tensor) -> Tensor:
        return torch.linalg.eigvalsh(kernel / kernel.trace()).abs().pow(alpha).sum().log2() / (1 - alpha)

    a, b = gram(first), gram(second)
    return entropy(a) + entropy(b) - entropy(a * b)


class MessagePassingBrainIB(nn.Module):
    """The paper's model for one view. ``settings`` is read for its numbers only."""

    def __init__(self, settings, regions: int) -> None:
        super().__init__()
        self.settings, self.regions = settings, regions
        narrow, hidden = settings.generator_hidden, settings.hidden
        self.mlp = nn.Sequential(nn.Linear(regions, narrow), nn.ReLU(), nn.Linear(narrow, regions))
        self.layers = nn.ModuleList(MaskedGIN(hidden if k else regions, hidden) for k in range(settings.layers))
        second_order = settings.pooling == "second-order"
        if second_order:
            self.mapping = nn.Linear(hidden, settings.pooled, bias=False)
        self.classifier = nn.Linear(settings.pooled**2 if second_order else hidden, 1)

    @staticmethod
    def own_name(dense_name: str) -> str:
        return dense_name.removeprefix("branches.0.").removeprefix("generator.").removeprefix("pool.")

    def load_dense(self, dense: nn.Module) -> None:
        state = self.state_dict() | {self.own_name(name): t for name, t in dense.state_dict().items()}
        self.load_state_dict(state)

    def edge_weights(self, batch: Batch, gumbel: Tensor | None) -> Tensor:
        """Equations 7 to 9, read off at the graphs' edges."""
        n, k = self.regions, self.settings.group_size
        p = torch.sigmoid(self.mlp(batch.x)).reshape(batch.num_graphs, n * n)
        log_p = nn.functional.pad(p.log(), (0, -n * n % k), value=-torch.inf).reshape(len(p), -1, k)
        if self.training:
            log_p = log_p + (-torch.empty_like(log_p).exponential_().log() if gumbel is None else gumbel)
        soft = torch.softmax(log_p / self.settings.temperature, dim=-1)
        hard = nn.functional.one_hot(soft.argmax(dim=-1), k).to(soft.dtype)
        mask = (hard - soft.detach() + soft).flatten(1)[:, : n * n].reshape(-1, n)
        source, target = batch.edge_index
        return mask[target, source % n]

    def encode(self, batch: Batch, weight: Tensor | None) -> Tensor:
        x = batch.x
        for layer in self.layers:
            x = layer(x, batch.edge_index, weight)
        if self.settings.pooling != "second-order":
            pools = {"sum": global_add_pool, "mean": global_mean_pool, "max": global_max_pool}
            return pools[self.settings.pooling](x, batch.batch)
        mapped, _ = to_dense_batch(self.mapping(x), batch.batch)
        return (mapped.transpose(1, 2) @ mapped).flatten(1)

    def forward(self, batch: Batch, gumbel: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        subgraph = self.encode(batch, self.edge_weights(batch, gumbel))
        logits = self.classifier(nn.functional.dropout(subgraph, self.settings.dropout, self.training))
        information = renyi_information(self.encode(batch, None), subgraph) if self.training else None
        return logits.squeeze(1), information
