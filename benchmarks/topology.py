"""The six nodal measures at the five densities, against networkx, on one thread."""

import argparse
import time

import networkx as nx
import numpy as np
import torch

from brainib.synthetic import SyntheticCohort
from brainib_core.connectome.connectivity import fisher_z
from brainib_core.connectome.graphs import strongest_edges, to_square
from brainib_core.explain.plan import DENSITIES
from brainib_core.explain.topology import graphs_at_once, measure_areas
from brainib_core.training.hardware import choose_hardware
from devices import add_device


def networkx_measures(adjacency):
    """The six measures of one graph, as [6, regions]."""
    graph = nx.from_numpy_array(adjacency, edge_attr=None)
    distances, others = dict(nx.all_pairs_shortest_path_length(graph)), len(graph) - 1
    beyond = max(max(row.values()) for row in distances.values()) + 1
    measures = [
        nx.betweenness_centrality(graph),
        nx.degree_centrality(graph),
        nx.clustering(graph),
        {node: sum(1 / steps for steps in distances[node].values() if steps) / others for node in graph},
        # A copy is searched several times as fast as the view that nx.local_efficiency takes.
        {node: nx.global_efficiency(graph.subgraph(graph[node]).copy()) for node in graph},
        {node: sum(distances[node].get(other, beyond) for other in graph) / others for node in graph},
    ]
    return np.array([[measure[node] for node in graph] for measure in measures])


def networkx_areas(weights, regions):
    """One subject's areas under the measures' curves."""
    graphs = (to_square(torch.from_numpy(strongest_edges(weights, density)), regions) for density in DENSITIES)
    return np.trapezoid([networkx_measures(graph.numpy()) for graph in graphs], DENSITIES, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--regions", type=int, default=116)
    parser.add_argument("--subjects", type=int, default=18)
    add_device(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cohort = SyntheticCohort(sites=(options.subjects,), regions=options.regions)
    weights = np.abs([fisher_z(series) for *_, series in cohort.subjects()])
    batches = (
        torch.from_numpy(weights).to(choose_hardware(options.device).device).split(graphs_at_once(options.regions))
    )
    measure_areas(batches[0], options.regions)  # Warm-up.

    start = time.perf_counter()
    ours = torch.cat([measure_areas(batch, options.regions) for batch in batches]).cpu()
    middle = time.perf_counter()
    theirs = [networkx_areas(row, options.regions) for row in weights]
    end = time.perf_counter()
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    print(f"{options.subjects} synthetic subjects, {options.regions} regions, {len(DENSITIES)} densities; they agree")
    for name, seconds in (("networkx", end - middle), ("brainib", middle - start)):
        print(f"{name}: {1e3 * seconds / options.subjects:.1f} ms a subject")
    print(f"ratio={(end - middle) / (middle - start):.1f}")


if __name__ == "__main__":
    main()
