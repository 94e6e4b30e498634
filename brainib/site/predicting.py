"""``brainib site predict``: scoring new subjects with a trained model, at the site alone."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from brainib.display import Display
from brainib.region_tables import Paths, as_paths, view_regions
from brainib.site import FOLDER
from brainib.site.listing import Listing
from brainib.site.referencing import read_scans, site_reference
from brainib_client.engine import Engine
from brainib_client.exclusions import Exclusion
from brainib_client.folder import SiteFolder
from brainib_client.new_scans import NewSubject
from brainib_client.reference import Reference
from brainib_client.scoring import Scored, score_subject
from brainib_core.connectome.edge_table import edge_table
from brainib_core.connectome.regions import Regions
from brainib_core.errors import BrainibError, listed
from brainib_core.explain.plan import top_edges
from brainib_core.files import is_present, make_private_folder, require_vacant
from brainib_core.model_file import load_model
from brainib_core.model_header import read_header
from brainib_core.protocol.study import Study
from brainib_core.spreadsheets import write_csv
from brainib_core.threads import steady_pool
from brainib_core.training.flat import FlatModel
from brainib_core.training.hardware import choose_hardware
from brainib_server.run_folder import RunFolder

NOTICE = "This is research software, not a diagnostic device. Do not use its scores to decide on anyone's care."
_SHOWN = 20
_UNCALIBRATED = "A private model gives no probability: log_odds is a standardised score, which predicts by its sign"


class Predictions(NamedTuple):
    """``scores`` has a row for each subject, and ``subgraphs`` each one's top edges. Subject-level: do not share."""

    scores: pd.DataFrame
    subgraphs: pd.DataFrame


def predict(
    model: str | Path,
    scans: Paths,
    *,
    out: str | Path | None = None,
    participants: str | Path | None = None,
    reference: Paths = (),
    refit: bool = False,
    region_table: Paths = (),
    overwrite: bool = False,
    folder: str | Path = FOLDER,
    quiet: bool = False,
) -> Predictions:
    """Score new subjects. Nothing leaves the site, and a score does not depend on who else is scored.

    Parameters
    ----------
    model
        A run's ``model.safetensors``, or the run's folder.
    scans
        A time series or a folder of them, for each of the model's views.
    out
        A folder for ``predictions.csv`` and ``subgraphs.csv``.
    participants
        A table of age, sex and motion, for a model that regresses them out. By default, the site's own.
    reference
        The scans from which the site's statistics of each edge are frozen, the first time. By default, the store.
    refit
        Replace the frozen statistics.
    region_table
        The regions' names and networks, for an atlas that does not ship with the package.
    overwrite
        Replace the predictions that ``out`` holds.
    """
    site, display = SiteFolder.open(folder), Display(quiet)
    path = RunFolder(Path(model)).model() if Path(model).is_dir() else Path(model)
    header, (trained, study) = read_header(path), load_model(path)
    regions, weights = view_regions(study, region_table), FlatModel(trained).state.numpy()
    if out is not None:
        _check_out(Path(out), overwrite)
    listing = Listing(site, study, participants)
    with steady_pool() as pool, Engine(study, choose_hardware("cpu", "float32")) as engine:
        subjects, left_out = read_scans(site, header, as_paths(scans), listing, pool)
        _require_any(subjects, left_out, display)
        statistics = site_reference(site, header, as_paths(reference), listing, pool, engine, refit=refit)
        if statistics.adjustment:
            subjects, unlisted = listing.new(subjects, statistics.adjustment)
            _require_any(subjects, left_out := left_out + unlisted, display)
        scored = engine.run(lambda one: score_subject(engine, study, weights, one, statistics), subjects)
    by_name = {one.subject.id: result for one, result in zip(subjects, scored, strict=True)}
    notes = {one.subject.id: one.all_notes() for one in subjects}
    rule = _UNCALIBRATED if study.privacy else _decision_rule(study, trained.fitted.log_odds(0.0))
    predictions = Predictions(_scores(by_name, notes, rule, left_out, study), _subgraphs(by_name, study, regions))
    site.audit.add("predicted", group=len(subjects))
    if out is not None:
        make_private_folder(Path(out))
        for name, table in zip(("predictions", "subgraphs"), predictions, strict=True):
            write_csv(Path(out, f"{name}.csv"), list(table.columns), table.itertuples(index=False))
    _show(display, predictions, study, len(subjects))
    if rule:
        why = ", not 0.5: that is its share of the subjects who calibrated the model"
        display.say(f"{rule}{'' if study.privacy else why}.")
    display.exclusions(left_out, None)
    for name, own in notes.items():
        if own:
            display.say(f"{name}: {'; '.join(own)}.")
    if participants and not study.features.regress:
        display.say("The model regresses nothing out, so --participants was not read.")
    display.say(f"{_treatment(study, statistics)} Nothing left the site.")
    display.say(f"Every score and subgraph is in {out}." if out else "Add --out DIR for every score and subgraph.")
    display.say(NOTICE)
    return predictions


def _check_out(out: Path, overwrite: bool) -> None:
    if not is_present(out / "predictions.csv"):
        require_vacant(out, "--out")
    elif not overwrite:
        raise BrainibError(f"{out} holds predictions. Choose another --out folder, or add --overwrite.")


def _require_any(subjects: Sequence[NewSubject], left_out: Sequence[Exclusion], display: Display) -> None:
    if not subjects:
        display.exclusions(left_out, None)
        raise BrainibError(f"No scan can be scored. For example, {left_out[0].reason}: {left_out[0].detail}.")


def _decision_rule(study: Study, log_odds: float) -> str:
    """Say at which probability the prediction changes, unless that is 0.5."""
    threshold = f"{1 / (1 + math.exp(-log_odds)):.3f}"
    return (
        "" if threshold == "0.500" else f"The prediction is {study.label.positive} above a probability of {threshold}"
    )


def _treatment(study: Study, reference: Reference) -> str:
    """Say what the reference did to the edges."""
    scans = f"this site's {reference.subjects} frozen reference scans"
    scaled = {"site": scans, "combat": f"ComBat, from {scans}", "pooled": "the training sites' pooled statistics"}
    said = [f"Edges were scaled by {scaled[study.features.harmonize]}."] * study.model.standardize
    regressed = reference.adjustment.regressed if reference.adjustment else []
    if regressed:
        said.append(f"The reference's slopes on {listed(regressed)} were regressed out.")
    if flat := [name for name in study.features.regress if name not in regressed]:
        said.append(f"Too few reference scans differ in {listed(flat)} for a slope, so that stays in, as in a study.")
    return " ".join(said)


def _scores(
    scored: dict[str, Scored], notes: dict[str, list[str]], rule: str, left_out: Sequence[Exclusion], study: Study
) -> pd.DataFrame:
    log_odds = torch.tensor([result.log_odds for result in scored.values()], dtype=torch.float64)
    chances = [np.nan] * len(scored) if study.privacy else log_odds.sigmoid().tolist()
    rows = [
        (
            name,
            study.label.positive if scored[name].positive else study.label.negative,
            chance,
            value,
            "; ".join(filter(None, [*notes[name], rule, NOTICE])),
        )
        for name, value, chance in zip(scored, log_odds.tolist(), chances, strict=True)
    ]
    rows += [(case.subject, "", np.nan, np.nan, f"Not scored, {case.reason}: {case.detail}") for case in left_out]
    return pd.DataFrame(rows, columns=["subject", "prediction", "probability", "log_odds", "note"])


def _subgraphs(scored: dict[str, Scored], study: Study, regions: Sequence[Regions]) -> pd.DataFrame:
    views = zip(study.views, regions, strict=True)
    edges = pd.concat((edge_table(own).assign(view=view.name) for view, own in views), ignore_index=True)
    tops = [top_edges(result.subgraph) for result in scored.values()]
    table = edges.iloc[np.concatenate(tops)].reset_index(drop=True)
    table.insert(0, "subject", np.repeat(list(scored), len(tops[0])))
    pairs = list(zip(scored.values(), tops, strict=True))
    return table.assign(
        weight=np.concatenate([result.subgraph[top] for result, top in pairs], dtype=np.float64),
        contribution=np.concatenate([result.contribution[top] for result, top in pairs], dtype=np.float64),
    )


def _show(display: Display, predictions: Predictions, study: Study, count: int) -> None:
    strongest = predictions.subgraphs.drop_duplicates("subject")
    rows = predictions.scores.merge(strongest, on="subject").head(_SHOWN).itertuples()
    title, shown = ("Score for", "log_odds") if study.privacy else ("Probability of", "probability")
    display.table(
        ["Subject", "Prediction", f"{title} {study.label.positive}", "Top edge of their subgraph"],
        ((row.subject, row.prediction, f"{getattr(row, shown):.3f}", f"{row.name_a} - {row.name_b}") for row in rows),
    )
    if count > _SHOWN:
        display.say(f"These are the first {_SHOWN} of {count}.")
