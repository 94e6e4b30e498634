"""The tables of ``explanations/``."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from brainib_core.connectome.edge_table import edge_table
from brainib_core.explain.plan import MEASURES, top_edges
from brainib_server.explanations.record import Summary
from brainib_server.report.mask_tables import mask_tables
from brainib_server.report.run import Run, ViewPart

FALSE_DISCOVERY_RATE = 0.05
_ONE_WAY = 0.5
"""An edge has a direction if at least this share of its importance pushes one way."""


def explanation_tables(run: Run) -> dict[str, pd.DataFrame]:
    """Return each table that the run has rows for."""
    if not run.explanations:
        return {}
    parts: dict[str, list[pd.DataFrame]] = {}
    for view in run.views:
        for name, table in _view_tables(view, run):
            parts.setdefault(name, []).append(table.assign(view=view.name))
    tables = {name: pd.concat(views, ignore_index=True) for name, views in parts.items()}
    tables["edges"] = tables["edges"].sort_values("importance", ascending=False, kind="stable", ignore_index=True)
    tables |= _trust_tables(run.explanations.summary) | mask_tables(run)
    return {name: table for name, table in tables.items() if len(table)}


def _view_tables(view: ViewPart, run: Run) -> Iterator[tuple[str, pd.DataFrame]]:
    edges, label = edge_table(view.regions), run.study.label
    yield "edges", _ranking(edges, view, {1: label.positive, -1: label.negative})
    graphs = view.graphs
    if "perturbed" in view.arrays:
        graphs |= dict(zip(("negative perturbed", "positive perturbed"), view.arrays["perturbed"], strict=True))
    for name, values in graphs.items():
        top = top_edges(np.abs(values))
        yield "dominant", edges.iloc[top].assign(graph=name, rank=np.arange(len(top)) + 1, weight=values[top])
    if view.networks:
        yield "networks", _network_totals(view)
    if "topology" in view.arrays and view.arrays["topology"].size:
        nodes = _nodes(view)
        yield "regions", nodes
        if view.networks:
            yield "systems", _systems(nodes)


def _ranking(edges: pd.DataFrame, view: ViewPart, classes: dict[int, str]) -> pd.DataFrame:
    arrays = view.arrays
    way = np.sign(arrays["push"]) * (np.abs(arrays["push"]) >= _ONE_WAY * arrays["importance"])
    table = edges.assign(higher_predicts=pd.Series(way).map(classes))
    if "mask" in arrays:
        table["mask"] = arrays["mask"]
    elif view.members.size:
        table["mask"] = arrays["connection_masks"].sum(axis=(0, 1)) / view.members.sum()
    table.insert(2, "importance", arrays["importance"])
    table.insert(3, "direction", way.astype(int))
    if "connectivity" in arrays:
        table["mean_z"] = arrays["connectivity"]
    if "repeats" in arrays:
        table["repeats"] = arrays["repeats"]
    if "effect" in arrays:
        kind = "subgraph" if "subgraphs" in arrays else "mask"
        table = table.assign(**{f"{kind}_{name}": own for name, own in view.graphs.items() if name != "importance"})
        table = table.assign(**{name: arrays[name] for name in ("effect", "effect_se", "p", "q")})
        table["significant"] = arrays["q"] <= FALSE_DISCOVERY_RATE
    return table


def _network_totals(view: ViewPart) -> pd.DataFrame:
    first, second = np.array(view.networks, object)[np.sort(view.membership[np.array(view.ends)], axis=0)]
    tables = []
    for name, values in view.graphs.items():
        weights = np.abs(values) if name == "importance" else values
        top = np.isin(np.arange(len(values)), top_edges(np.abs(values)))
        edges = pd.DataFrame({"graph": name, "network_a": first, "network_b": second, "weight": weights, "top": top})
        groups = edges.groupby(["graph", "network_a", "network_b"], as_index=False)
        tables.append(
            groups.agg(
                edges=("top", "size"), total=("weight", "sum"), mean=("weight", "mean"), top_edges=("top", "sum")
            )
        )
    return pd.concat(tables)


def _nodes(view: ViewPart) -> pd.DataFrame:
    names = view.regions.names
    regions = pd.DataFrame({"region": np.arange(len(names)) + 1, "name": names, "network": view.regions.networks})
    return pd.concat(
        regions.assign(measure=measure, positive=positive, negative=negative)
        for measure, negative, positive in zip(MEASURES, *view.arrays["topology"], strict=True)
    )


def _systems(nodes: pd.DataFrame) -> pd.DataFrame:
    """Average over each network's regions. The first rank is the highest value, or the shortest path length."""
    table = nodes.groupby(["measure", "network"], sort=False)[["positive", "negative"]].mean().reset_index()
    for side in ("positive", "negative"):
        merit = table[side].where(table["measure"] != "path_length", -table[side])
        table[f"{side}_rank"] = merit.groupby(table["measure"]).rank(method="min", ascending=False).astype(int)
    return table


def _trust_tables(summary: Summary) -> dict[str, pd.DataFrame]:
    splits = [
        split.model_dump(exclude={"halves"})
        | {f"half_{side}": ", ".join(half) for side, half in zip("ab", split.halves, strict=True)}
        for split in summary.splits
    ]
    checks = [
        {"ranking": ranking, "against": against, **agreement.model_dump()}
        for ranking, others in summary.checks.items()
        for against, agreement in others.items()
    ]
    return {
        "fidelity": pd.DataFrame(flattened(row.model_dump()) for row in summary.fidelity),
        "scores": pd.DataFrame(
            flattened({"condition": name} | row.model_dump()) for name, row in summary.scores.items()
        ),
        "repeatability": pd.DataFrame(splits),
        "checks": pd.DataFrame(checks),
    }


def flattened(row: dict[str, object]) -> dict[str, object]:
    """Give each interval's two ends a column."""
    flat: dict[str, object] = {}
    for name, value in row.items():
        stem = name.removesuffix("_interval").removesuffix("_range")
        flat |= {f"{stem}_low": value[0], f"{stem}_high": value[1]} if isinstance(value, tuple) else {name: value}
    return flat
