"""Six nodal measures of many undirected graphs at once (BrainIB, section VI-B2; Rubinov and Sporns 2010).

A breadth-first search from every node of every graph is one batched matrix product a step.
"""

import torch
from torch import Tensor
from torch.nn import functional

from brainib_core.connectome.graphs import strongest_edges, to_square
from brainib_core.explain.plan import DENSITIES

_CACHED_VALUES = 250_000
_WIDTH_STEP = 4


def graphs_at_once(regions: int) -> int:
    """Return how many graphs to measure together, so that they stay in the processor's cache."""
    return max(1, _CACHED_VALUES // regions**2)


def measure_areas(weights: Tensor, regions: int) -> Tensor:
    """Return each measure's area under its curve over the densities: edges [B, E] -> [B, 6, n]."""
    graphs = (torch.from_numpy(strongest_edges(weights.cpu().numpy(), density)) for density in DENSITIES)
    curves = torch.stack([nodal_measures(to_square(kept.to(weights), regions)) for kept in graphs])
    return torch.trapezoid(curves, weights.new_tensor(DENSITIES), dim=0)


def nodal_measures(adjacency: Tensor) -> Tensor:
    """Return ``plan.MEASURES``, scaled as networkx scales them: 0/1 matrices [B, n, n] -> [B, 6, n].

    In the path length, a node that cannot be reached is one step beyond the graph's longest shortest path.
    """
    others, degree = adjacency.shape[-1] - 1, adjacency.sum(dim=-1)
    pairs = (degree * (degree - 1)).clamp_min(1)
    levels = _shortest_paths(adjacency)
    reached = torch.stack([level.sign().sum(dim=-1) for level in levels], dim=-1)  # [B, n, steps]
    steps = torch.arange(1, len(levels) + 1).to(adjacency)
    beyond = reached.any(dim=1).sum(dim=-1, keepdim=True) + 1
    measures = [
        _dependencies(levels, adjacency) / max(others * (others - 1), 1),
        degree / others,
        ((adjacency @ adjacency) * adjacency).sum(dim=-1) / pairs,
        (reached / steps).sum(dim=-1) / others,
        _closeness_of_neighbours(adjacency, degree) / pairs,
        ((reached * steps).sum(dim=-1) + beyond * (others - reached.sum(dim=-1))) / others,
    ]
    return torch.stack(measures, dim=1)


def _shortest_paths(adjacency: Tensor) -> list[Tensor]:
    """Count the shortest paths between the pairs that are 1, 2, ... steps apart."""
    unseen = 1 - adjacency - torch.eye(adjacency.shape[-1]).to(adjacency)
    levels = [adjacency]
    while (paths := (levels[-1] @ adjacency).mul_(unseen)).amax() > 0:
        unseen -= paths.sign()
        levels.append(paths)
    return levels


def _dependencies(levels: list[Tensor], adjacency: Tensor) -> Tensor:
    """Sum, over ordered pairs, the share of their shortest paths through each node (Brandes 2001)."""
    total, onward = torch.zeros_like(adjacency[:, 0]), torch.zeros_like(adjacency)
    for far, near in zip(levels[:0:-1], levels[-2::-1], strict=True):
        onward = (onward.add_(far.sign()).div_(far.clamp_min(1)) @ adjacency).mul_(near)
        total += onward.sum(dim=1)
    return total


def _closeness_of_neighbours(adjacency: Tensor, degree: Tensor) -> Tensor:
    """Sum 1 / distance over the pairs of each node's neighbours, within the graph that those neighbours form."""
    size = adjacency.shape[-1]
    # Each node's neighbours, then an extra node that has no edge, to fill neighbourhoods up to one width.
    nodes = torch.arange(size, device=adjacency.device)
    slots = torch.where(adjacency > 0, adjacency.cumsum(dim=-1).long() - 1, size).flatten(0, 1)
    neighbours = slots.new_full((len(slots), size + 1), size).scatter_(1, slots, nodes.expand_as(slots))
    rows = functional.pad(adjacency + torch.eye(size).to(adjacency), (0, 1, 0, 1)).flatten(0, 1)
    degrees = degree.flatten()
    widths, sums = (degrees / _WIDTH_STEP).ceil().mul(_WIDTH_STEP).clamp_max(size), torch.zeros_like(degrees)
    for width in map(int, widths[degrees > 1].unique().tolist()):
        for chosen in (widths == width).nonzero()[:, 0].split(max(1, 2 * _CACHED_VALUES // (width * size))):
            members = neighbours[chosen, :width]
            heard = rows.index_select(0, (members + (chosen // size * (size + 1))[:, None]).flatten())
            linked = heard.view(len(chosen), width, -1).gather(2, members[:, None].expand(-1, width, -1))
            sums[chosen] = _inverse_distances(linked, degrees[chosen])
    return sums.view_as(degree)


def _inverse_distances(linked: Tensor, sizes: Tensor) -> Tensor:
    """Sum 1 / distance in graphs with self-loops. Each drops out of the search once it reaches nobody new."""
    within, counts = linked, linked.sum(dim=(1, 2))
    sums, searching, steps = counts - sizes, torch.arange(len(linked), device=linked.device), 1
    while len(searching):
        within, steps = (within @ linked).clamp_max_(1), steps + 1
        before, counts = counts, within.sum(dim=(1, 2))
        sums[searching] += (counts - before) / steps
        going = ((counts > before) & (counts < sizes[searching].square())).nonzero()[:, 0]
        if len(going) < len(searching):
            within, linked, counts, searching = (
                part.index_select(0, going) for part in (within, linked, counts, searching)
            )
    return sums
