"""Writing the report with its figures and tables."""

import base64
import hashlib
import math
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

import jinja2
import pandas as pd
from rich.filesize import decimal

from brainib_core.explain import plan
from brainib_core.explain.perturbation import perturbed_regions
from brainib_core.files import write_atomically
from brainib_core.protocol import inner_folds, privacy
from brainib_core.spreadsheets import write_csv
from brainib_server.census import preparation_warning
from brainib_server.report import choices, features, finding, leakage
from brainib_server.report.charts import charts
from brainib_server.report.cohort_tables import cohort_tables
from brainib_server.report.confound_tables import confound_tables
from brainib_server.report.connectomes import connectome_figures
from brainib_server.report.denoising import in_words, on_denoising
from brainib_server.report.drawing import as_svg, house_style
from brainib_server.report.edge_tables import FALSE_DISCOVERY_RATE, explanation_tables
from brainib_server.report.mask_figures import mask_figures
from brainib_server.report.run import Run
from brainib_server.report.scene import scene
from brainib_server.report.score_tables import score_tables
from brainib_server.report.table_one import TableOne
from brainib_server.run_folder import RunFolder


def write_report(run: Run, folder: RunFolder) -> None:
    """Write the tables, the figures, and last the page."""
    explained, scored = explanation_tables(run), score_tables(run) | cohort_tables(run) | confound_tables(run)
    _write_tables(folder.explanations.parent, explained)
    _write_tables(folder.tables, scored)
    with house_style():
        drawn = [charts(run, scored), *(connectome_figures(run, view) for view in run.views)]
        drawn.append(mask_figures(run, explained))
        figures = {name: as_svg(figure, name) for group in drawn for name, figure in group}
    folder.figures.mkdir(exist_ok=True)
    for name, svg in figures.items():
        write_atomically(folder.figures / f"{name}.svg", svg)
    write_atomically(folder.report, _page(run, explained | scored, figures).encode(errors="replace"))


def _write_tables(folder: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        folder.mkdir(exist_ok=True)
        write_csv(folder / f"{name}.csv", list(table.columns), table.itertuples(index=False))


def _page(run: Run, tables: Mapping[str, pd.DataFrame], figures: Mapping[str, str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"figure": _figure, "size": decimal, "count": "{:,}".format, "percent": "{:.0%}".format}
    environment.filters["in_words"] = in_words
    script = files(__package__).joinpath("templates", "scene.js").read_text(encoding="utf-8")
    summary = run.explanations and run.explanations.summary
    return environment.get_template("report.html").render(
        run=run,
        study=run.study,
        overall=run.results.overall,
        summary=summary,
        finding=finding.finding(run.results),
        against_baseline=summary and finding.against_baseline(summary),
        against_covariates=summary and finding.against_covariates(summary),
        on_confounding=summary and finding.on_confounding(run.results, summary),
        on_fidelity=summary and finding.on_fidelity(summary),
        cautions=finding.cautions(summary) if summary else [],
        on_folds=finding.on_folds(run.study, run.results),
        on_denoising=on_denoising(run),
        on_features=features.on_features(run.study),
        on_adaptation=features.on_adaptation(run.study),
        on_baseline=features.on_baseline(run.study),
        choices=run.results.selection and list(choices.choice_rows(run.study, run.results)),
        on_unvalidated=choices.on_unvalidated(run.study, run.results),
        inner_folds=inner_folds,
        on_lopsided_sites=finding.on_lopsided_sites(run.study, run.results),
        on_preparation=run.census and preparation_warning(run.study, run.census.accounts),
        table_one=run.census and TableOne(run, run.census),
        follows=finding.follows,
        on_membership=leakage.on_membership(run.results),
        on_guarantee=leakage.on_guarantee(run.results),
        private_bins=privacy.BINS,
        tables=tables,
        figures=figures,
        scenes={view.number: scene(view) for view in run.views if view.regions.coordinates},
        perturbed={view.number: perturbed_regions(run.study, view.number - 1) for view in run.views},
        plan=plan,
        false_discovery_rate=FALSE_DISCOVERY_RATE,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _figure(value: float | None, form: str = ".3f") -> str:
    return "\N{EN DASH}" if value is None or math.isnan(value) else format(value, form).replace("-", "\N{MINUS SIGN}")
