"""Naming edges in a table."""

import numpy as np
import pandas as pd

from brainib_core.connectome.regions import Regions


def edge_table(regions: Regions) -> pd.DataFrame:
    """Return a row for each edge, with its two regions' numbers (from 1), names and networks."""
    sides = dict(zip("ab", np.triu_indices(len(regions.names), k=1), strict=True))
    columns = {f"region_{side}": ends + 1 for side, ends in sides.items()}
    for kind, names in (("name", regions.names), ("network", regions.networks)):
        columns |= {f"{kind}_{side}": np.array(names, object)[ends] for side, ends in sides.items() if names}
    return pd.DataFrame(columns)
