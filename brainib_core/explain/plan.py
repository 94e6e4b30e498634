"""What the explanations consist of. It is the same in every study, so no result can steer it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TOP_EDGES = 50
"""The size of a dominant subgraph (BrainIB, section VI-B1)."""

TOP_SHARE = 0.05
"""The share of the connections that GNNExplainer's tables list (MGIN, section 3.4)."""

COVARIATES = ("age", "sex", "motion")
COVARIATE_SUMS = (len(COVARIATES), len(COVARIATES) + 1)
"""The shape of their products with each other, and last with the label."""

SITE_SHARES = ("measured", "harmonized", "sizes", "score")
"""What is tested for site information: Fisher z, the features as the model reads them, their sizes, and its score."""

MEASURES = ("betweenness", "degree", "clustering", "efficiency", "local_efficiency", "path_length")
DENSITIES = (0.1, 0.2, 0.3, 0.4, 0.5)
MAX_MEASURED_REGIONS = 500
"""Local efficiency takes time as the fourth power of the regions, so larger views go without the measures."""

SHARES = (0.01, 0.05, 0.2)
"""The sizes of the subgraph whose fidelity is tested, as shares of all edges."""
DRAWS = 20


class Condition(NamedTuple):
    """One way to score the held-out subjects."""

    name: str
    share: float = 0.0
    draw: int = 0


CONDITIONS = (
    *map(Condition, ("whole", "baseline", "no_graph", "untrained", "perturbed", "covariates", *COVARIATES)),
    *(Condition(name, share) for share in SHARES for name in ("keep", "remove")),
    *(Condition("random", share, draw) for share in SHARES for draw in range(DRAWS)),
)


def edges_in(share: float, edges: int) -> int:
    """Return the number of edges in a subgraph."""
    return max(1, round(share * edges))


def top_edges(values: NDArray[np.floating]) -> NDArray[np.intp]:
    """Return the dominant subgraph: the 50 largest values, or in a small atlas the largest fifth."""
    return np.argsort(-values, kind="stable")[: min(TOP_EDGES, edges_in(0.2, len(values)))]


def measured_regions(regions: Sequence[int]) -> list[int]:
    """Return how many of each view's regions get the nodal measures: all or none."""
    return [count if count <= MAX_MEASURED_REGIONS else 0 for count in regions]
