"""What the report's 3D view draws."""

from functools import cache

import numpy as np

from brainib_server.report.connectomes import Dominant, network_colours
from brainib_server.report.run import ViewPart

_POINTS_A_HEMISPHERE = 2_562  # fsaverage lists its vertices from coarse to fine, so these are spread evenly.


def scene(view: ViewPart) -> dict[str, object]:
    """Return the cortex's outline, the regions, and each dominant subgraph's edges."""
    regions, palette = view.regions, network_colours(view)
    graphs = {name: Dominant(view, name) for name in view.graphs}
    networks = [f" ({network})" for network in regions.networks] if regions.networks else [""] * len(regions.names)
    return {
        "cortex": _cortex(),
        "places": regions.coordinates,
        "names": [name + network for name, network in zip(regions.names, networks, strict=True)],
        "colours": [palette[at] for at in view.membership],
        "graphs": {
            name: list(zip(graph.ends.tolist(), graph.widths.round(2).tolist(), graph.colours, strict=True))
            for name, graph in graphs.items()
        },
    }


@cache
def _cortex() -> list[list[int]]:
    from nilearn.datasets import load_fsaverage  # fsaverage5 ships with nilearn, so nothing is downloaded.

    meshes = load_fsaverage("fsaverage5")["pial"].parts.values()
    points: list[list[int]] = (
        np.concatenate([mesh.coordinates[:_POINTS_A_HEMISPHERE] for mesh in meshes]).round().astype(int).tolist()
    )
    return points
