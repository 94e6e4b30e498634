"""The figures of accuracy, training and fidelity."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from brainib_core.evaluation.metrics import Interval
from brainib_server.explanations.record import Summary
from brainib_server.report.drawing import GREY, INK, NEGATIVE, PALE, POSITIVE, label
from brainib_server.report.run import Run


def charts(run: Run, tables: Mapping[str, pd.DataFrame]) -> Iterator[tuple[str, Figure]]:
    """Yield each figure that the run has data for, by name."""
    if run.results.overall.within_site_auc is not None:
        yield "forest", _forest(run)
    if "roc" in tables:
        yield "roc-calibration", _roc_and_calibration(tables["roc"], tables["calibration"])
    if run.results.curves:
        yield "training", _training(run)
    if run.explanations and run.explanations.summary.fidelity:
        yield "fidelity", _fidelity(run.explanations.summary)


def _forest(run: Run) -> Figure:
    overall, rows = run.results.overall, list[tuple[str, float | None, Interval | None, str, str]]()
    for site, metrics in run.results.sites.items():
        rows.append(
            (f"{label(site)} ({metrics.n or '-'})", metrics.auc, metrics.confidence_intervals.get("auc"), "s", INK)
        )
    interval = overall.confidence_intervals["within_site_auc"]
    rows.append((f"Within sites ({overall.within_site_auc_n})", overall.within_site_auc, interval, "D", POSITIVE))
    if linear := run.explanations and run.explanations.summary.scores.get("baseline"):
        rows.append(("Linear baseline", linear.auc, linear.auc_interval, "D", NEGATIVE))
    for name, metrics in run.results.subgroups.items():
        title = f"Subgroup {label(name)} ({metrics.n or '-'})"
        rows.append((title, metrics.auc, metrics.confidence_intervals.get("auc"), "o", INK))
    figure = Figure(figsize=(9, 0.7 + 0.21 * len(rows)))
    axes = figure.subplots()
    axes.axvline(0.5, color=GREY, linewidth=0.8, linestyle="--")
    for at, (_, auc, limits, marker, colour) in enumerate(rows):
        if auc is not None and limits:
            axes.plot(limits, [at, at], color=colour, linewidth=1.1)
            axes.plot(auc, at, marker, color=colour, markersize=4.5, clip_on=False)
        text = f"{auc:.3f} ({limits[0]:.3f} to {limits[1]:.3f})" if limits else "withheld or undefined"
        axes.text(1.02, at, text, transform=axes.get_yaxis_transform(), va="center", color=colour if limits else GREY)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.7)
    axes.set_xlim(min(0.45, *(row[2][0] - 0.02 for row in rows if row[2])), 1)
    axes.set_xlabel("AUC on held-out subjects, with its 95% interval")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return figure


def _roc_and_calibration(roc: pd.DataFrame, calibration: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(9, 3.5))
    left, right = figure.subplots(1, 2)
    for axes in (left, right):
        axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=0.8)
        axes.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    left.plot(roc["false_positive_rate"], roc["true_positive_rate"], color=POSITIVE, clip_on=False)
    left.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity")
    right.vlines(calibration["predicted"], calibration["observed_low"], calibration["observed_high"], GREY, linewidth=1)
    right.plot(calibration["predicted"], calibration["observed"], "o-", color=POSITIVE, markersize=4, clip_on=False)
    right.set(title="Calibration", xlabel="Predicted probability", ylabel="Share in the positive class")
    return figure


def _training(run: Run) -> Figure:
    terms = {
        "cross_entropy": "Cross-entropy",
        "information": "Information term, I(Z; Z_sub), in bits",
        "penalty": "Penalty",
    }
    if run.study.model.name not in ("brainib", "brainib-paper"):
        del terms["information"]
    figure = Figure(figsize=(9, 2.5))
    for axes, (term, title) in zip(figure.subplots(1, len(terms)), terms.items(), strict=True):
        for curve in reversed(run.results.curves):
            values, colour = getattr(curve, term), POSITIVE if curve.held_out is None else PALE
            axes.plot(np.arange(len(values)) + 1, values, color=colour, marker="o" if len(values) == 1 else "")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set(title=title, xlabel="Round")
    return figure


def _fidelity(summary: Summary) -> Figure:
    figure, rows = Figure(figsize=(9, 3)), summary.fidelity
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    places = np.arange(len(rows))
    left.axhline(summary.scores["whole"].auc, color=INK, linewidth=0.8, label="All edges")
    left.axhline(0.5, color=GREY, linewidth=0.8, linestyle="--", label="Chance")
    left.plot(places - 0.15, [row.keep_auc for row in rows], "o", color=NEGATIVE, label="Subgraph alone")
    left.plot(places, [row.random_auc for row in rows], "s", color=GREY, markersize=4, label="Random edges removed")
    left.vlines(places, [row.random_range[0] for row in rows], [row.random_range[1] for row in rows], GREY)
    left.plot(places + 0.15, [row.remove_auc for row in rows], "v", color=POSITIVE, label="Subgraph removed")
    left.set_ylabel("Within-site AUC")
    right.axhline(0, color=GREY, linewidth=0.8, linestyle="--")
    right.vlines(places, [row.gap_interval[0] for row in rows], [row.gap_interval[1] for row in rows], INK)
    right.plot(places, [row.gap for row in rows], "D", color=INK, markersize=5)
    right.set_ylabel("Gap in AUC, with its 95% interval")
    for axes in (left, right):
        axes.set_xticks(places, [f"{row.share:.0%} ({row.edges:,})" for row in rows])
        axes.set(xlim=(-0.5, len(rows) - 0.5), xlabel="Edges in the subgraph")
    figure.legend(loc="outside upper center", ncols=5)
    return figure
