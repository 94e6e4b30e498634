"""The tables of ``report-tables/``: how well the model scores, how it trained, and what left the sites."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import expit

from brainib_core.evaluation.counts import BOUNDARIES
from brainib_core.evaluation.metrics import Metrics, wilson
from brainib_server.report.choices import choice_table, mean_prior
from brainib_server.report.edge_tables import flattened
from brainib_server.report.run import Run
from brainib_server.results import curve_table

_CALIBRATION_GROUPS = 8


def score_tables(run: Run) -> dict[str, pd.DataFrame]:
    """Return each table that the run has rows for."""
    results = run.results
    groups: dict[str, tuple[str, Mapping[str, Metrics]]] = {
        "sites": ("site", results.sites),
        "subgroups": ("subgroup", results.subgroups),
        "folds": ("fold", results.folds),
        "validation": ("fold", results.validation),
    }
    if results.privacy:
        groups = {"overall": ("group", {"all": results.overall})}
    tables = {name: _figures(*group) for name, group in groups.items() if group[1]}
    if results.curves:
        tables["curves"] = curve_table(results)
    if results.score_histogram and np.sum(results.score_histogram, axis=1).all():
        counts, log_odds = np.array(results.score_histogram), BOUNDARIES + mean_prior(run.study, results)
        tables |= {"roc": _roc(counts, log_odds), "calibration": _calibration(counts, log_odds, run.study.min_group)}
    if results.selection:
        tables["selection"] = choice_table(results)
    if run.ledger:
        rows = ({"request": name} | entry.model_dump() for name, entry in run.ledger.topics.items())
        tables["released"] = pd.DataFrame(rows)
    return tables


def _figures(kind: str, groups: Mapping[str, Metrics]) -> pd.DataFrame:
    return pd.DataFrame(
        flattened({kind: name} | metrics.model_dump(exclude={"confidence_intervals"}) | metrics.confidence_intervals)
        | metrics.model_dump(include=set(metrics.confidence_intervals))
        for name, metrics in groups.items()
    )


def _roc(counts: np.ndarray, boundaries: np.ndarray) -> pd.DataFrame:
    above = np.pad(counts[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0))) / counts.sum(axis=1, keepdims=True)
    thresholds = [1.0, *expit(boundaries[::-1]), 0.0]
    return pd.DataFrame({"threshold": thresholds, "false_positive_rate": above[0], "true_positive_rate": above[1]})


def _calibration(counts: np.ndarray, boundaries: np.ndarray, min_group: int) -> pd.DataFrame:
    """Join neighbouring bins into groups of similar size. A subject's prediction is their bin's middle."""
    sizes, limits = counts.sum(axis=0), np.pad(boundaries, 1, mode="edge")
    least, predicted = max(sizes.sum() // _CALIBRATION_GROUPS, min_group), expit((limits[1:] + limits[:-1]) / 2)
    rows, start = [], 0
    for stop in range(1, len(sizes) + 1):
        size = int(sizes[start:stop].sum())
        if stop == len(sizes) or (size >= least and sizes[stop:].sum() >= max(least // 2, min_group)):
            observed = counts[1, start:stop].sum() / size
            rows.append((size, predicted[start:stop] @ sizes[start:stop] / size, observed, *wilson(observed, size)))
            start = stop
    return pd.DataFrame(rows, columns=["n", "predicted", "observed", "observed_low", "observed_high"])
