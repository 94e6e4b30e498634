"""From node embeddings to a graph embedding."""

from torch import Tensor, nn

from brainib_core.models.settings import Pooling


class Pool(nn.Module):
    """Bilinear second-order pooling, FLATTEN(W'H'HW) (equations 11 and 12), or the sum, mean or max.

    Shapes: [B, n, hidden] -> [B, width].
    """

    def __init__(self, kind: Pooling, hidden: int, pooled: int) -> None:
        super().__init__()
        self.kind = kind
        self.width = hidden
        if kind == "second-order":
            self.mapping = nn.Linear(hidden, pooled, bias=False)
            self.width = pooled * pooled

    def forward(self, nodes: Tensor) -> Tensor:
        match self.kind:
            case "second-order":
                mapped: Tensor = self.mapping(nodes)
                return (mapped.mT @ mapped).flatten(1)
            case "sum":
                return nodes.sum(dim=1)
            case "mean":
                return nodes.mean(dim=1)
            case "max":
                return nodes.amax(dim=1)
