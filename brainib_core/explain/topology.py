"""Six nodal measures of many undirected graphs at once (BrainIB, section VI-B2; Rubinov and Sporns 2010).

A breadth-first search from every node of every graph is one batched matrix product a step. Local efficiency needs
far more searches, in small graphs, and makes them on bit sets on the CPU.
"""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brainib_core.connectome.graphs import strongest_edges, to_square
from brainib_core.explain.plan import DENSITIES

_CACHED_VALUES = 250_000
_CACHED_WORDS = 32_768

Sets = NDArray[np.uint64]
"""Sets of nodes along the last axis, a bit for each."""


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
        _closeness_of_neighbours(adjacency) / pairs,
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


def _closeness_of_neighbours(adjacency: Tensor) -> Tensor:
    """Sum 1 / distance over the pairs of each node's neighbours, within the graph that those neighbours form.

    There is a search from each neighbour of each node, which ends once it has reached them all, or nobody new.
    """
    linked, size = adjacency.cpu().numpy() > 0, adjacency.shape[-1]
    neighbours, degrees = _bit_sets(linked), linked.sum(axis=-1).ravel()
    closed = neighbours | _bit_sets(np.eye(size, dtype=bool))
    unions, neighbours = _unions(closed), neighbours.reshape(len(degrees), -1)
    centres, starts = np.nonzero(linked.reshape(-1, size))
    reached, before = (
        closed.reshape(len(degrees), -1).take(centres - centres % size + starts, axis=0),
        np.ones_like(starts),
    )
    sums = torch.zeros(len(degrees), dtype=adjacency.dtype)
    for steps in itertools.count(1):
        reached &= neighbours.take(centres, axis=0)
        counts = np.einsum("sw->s", np.bitwise_count(reached), dtype=np.intp)
        sums += torch.from_numpy(np.bincount(centres, counts - before, len(sums))).to(sums) / steps
        if not len(going := np.flatnonzero((counts > before) & (counts < degrees[centres]))):
            break
        centres, before = centres[going], counts[going]
        reached = _one_step_further(reached.take(going, axis=0), centres // size, unions)
    return sums.view(-1, size).to(adjacency)


def _bit_sets(flags: NDArray[np.bool_]) -> Sets:
    """Pack the last axis into whole words."""
    padding = [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % 64)]
    return np.packbits(np.pad(flags, padding), axis=-1, bitorder="little").view(np.uint64)


def _unions(neighbours: Sets) -> Sets:
    """Tabulate the neighbours of every subset of each eight nodes: [B, n, words] -> [n / 8, B, 256, words]."""
    count, size, words = neighbours.shape
    eights = np.pad(neighbours, [(0, 0), (0, -size % 8), (0, 0)]).reshape(count, -1, 8, words).transpose(2, 1, 0, 3)
    table = np.zeros((256, *eights.shape[1:]), np.uint64)
    for bit, own in enumerate(eights):
        np.bitwise_or(table[: 2**bit], own, out=table[2**bit : 2 ** (bit + 1)])
    return np.ascontiguousarray(table.transpose(1, 2, 0, 3))


def _one_step_further(sets: Sets, graphs: NDArray[np.intp], unions: Sets) -> Sets:
    """Return the neighbours of each set in its graph, with a look-up for each byte (the method of four Russians)."""
    found, at_once = np.zeros_like(sets), _CACHED_WORDS // sets.shape[1]
    for start in range(0, len(sets), at_once):
        some = slice(start, start + at_once)
        own, offsets = found[some], 256 * graphs[some]
        for table, byte in zip(unions, sets[some].view(np.uint8).T, strict=False):
            own |= table.reshape(-1, sets.shape[1]).take(offsets + byte, axis=0)
    return found
