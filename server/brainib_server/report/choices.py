"""What the inner folds chose, as a table and in words."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import pandas as pd

from brainib_core.evaluation.calibration import LEAST_GAIN
from brainib_core.protocol.study import Study
from brainib_server.results import Choice, RunResults

_PARTS = {
    "readout": "the linear readout",
    "sizes": "the edges' sizes (graph branch)",
    "modules": "the pairs of modules (graph branch)",
    "messages": "the message passing (graph branch)",
    "model": "the model's score",
}


def choice_table(results: RunResults) -> pd.DataFrame:
    """Return one row for each job, the final model first."""
    rows = [
        choice.model_dump(exclude={"gains", "shifts"})
        | {f"gain_{part}": gain for part, gain in choice.gains.items()}
        | {f"shift_{part}": shift for part, shift in choice.shifts.items()}
        for choice in results.selection
    ]
    return pd.DataFrame(rows)


def weighted_parts(choice: Choice) -> list[str]:
    """Return the parts that count in the score. The least gain, which the first part always has, is no evidence."""
    return [part for at, (part, gain) in enumerate(choice.gains.items()) if gain > (0 if at else LEAST_GAIN)]


def choice_rows(study: Study, results: RunResults) -> Iterator[tuple[str, str, str]]:
    """Yield each thing that was chosen, with its value for the final model and over the folds."""
    final, *folds = results.selection
    figures = {
        "strength": ("Strength of the penalties", "g"),
        "round": ("Last round", ","),
        "threshold": ("Threshold, as a probability", ".3f"),
        "validated": ("Subjects validated on", ","),
    }
    if _solved(study):
        del figures["round"]
    for name, (title, form) in figures.items():
        yield title, format(getattr(final, name), form), _range([getattr(fold, name) for fold in folds], form)
    for part in final.gains:
        count = sum(part in weighted_parts(fold) for fold in folds)
        yield (
            f"Weight on {_PARTS[part]}",
            "yes" if part in weighted_parts(final) else "no",
            f"in {count} of {len(folds)}",
        )


def on_choices(study: Study, results: RunResults) -> str:
    """Say in one line what was chosen for the final model, unless nothing was."""
    if not (results.selection and (final := results.selection[0]).validated):
        return ""
    chosen = [f"strength {final.strength:g}", *[f"round {final.round}"] * (not _solved(study))]
    parts = f" Parts with weight: {', '.join(weighted_parts(final)) or 'none'}." * (len(final.gains) > 1)
    return (
        f"For the final model, the inner folds chose {', '.join(chosen)} and a threshold at probability "
        f"{final.threshold:.3f}.{parts}"
    )


def on_unvalidated(study: Study, results: RunResults) -> str:
    """Warn of the jobs for which the inner folds had nobody to validate on."""
    if not (bare := [choice for choice in results.selection if not choice.validated]):
        return ""
    folds = sum(choice.held_out is not None for choice in bare)
    jobs = ["the final model"] * (folds < len(bare))
    jobs += [f"{folds} of the {len(results.selection) - 1} folds"] if folds else []
    first, *others = bare[0].gains
    return (
        f"The inner folds could validate nothing for {' and '.join(jobs)}, for want of a site with enough of both "
        f"classes. There, nothing was chosen or calibrated: the strength is {bare[0].strength:g}"
        f"{'' if _solved(study) else ', all rounds run'}"
        f"{f', only {_PARTS[first]} counts' if others else ''} and the threshold is 0.5."
    )


def mean_prior(study: Study, results: RunResults) -> float:
    """Return what turns the histogram's scores into log-odds. It sums folds, so it takes their mean prior."""
    first_repeat = list(results.folds.items())[: len(results.folds) // study.folds.repeats]
    sizes = {name: fold.n or 0 for name, fold in first_repeat} if study.in_blocks else results.sizes
    priors = [
        (math.log(choice.threshold / (1 - choice.threshold)), size)
        for choice in results.selection
        if (size := sizes.get(choice.held_out or ""))
    ]
    return fmean(*zip(*priors, strict=True)) if priors else 0.0


def _solved(study: Study) -> bool:
    """A solver runs until it has converged, so no round is chosen."""
    return study.training.strategy == "lbfgs"


def _range(values: Sequence[float], form: str) -> str:
    return " to ".join(dict.fromkeys(format(end(values), form) for end in (min, max) if values))
