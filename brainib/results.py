"""A run's results, for use from Python."""

from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from brainib_client.lists import EXCLUSIONS
from brainib_core.errors import BrainibError
from brainib_core.evaluation.metrics import Metrics
from brainib_server.census import Census
from brainib_server.report.choices import choice_table
from brainib_server.report.cohort_tables import exclusions_by_site
from brainib_server.report.run import Run, load_run
from brainib_server.report.table_one import TableOne
from brainib_server.results import curve_table, read_results
from brainib_server.run_folder import RunFolder


def _table(kind: str, groups: dict[str, Metrics]) -> pd.DataFrame:
    rows = {name: metrics.model_dump() for name, metrics in groups.items()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(kind)


class Results:
    """A finished run.

    Parameters
    ----------
    folder
        The run's folder.

    Attributes
    ----------
    folder : pathlib.Path
    record : brainib_server.results.RunResults
        All of ``results.json``.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._paths = RunFolder(self.folder)
        if not self._paths.results.is_file():
            raise BrainibError(f"{folder} holds no finished run. Repeat the command that started it.")
        self.record = read_results(self._paths.results)

    @property
    def overall(self) -> pd.Series[Any]:
        """The figures over all held-out subjects."""
        return pd.Series(self.record.overall.model_dump(), name="overall")

    @property
    def sites(self) -> pd.DataFrame:
        """One row of figures for each site."""
        return _table("site", self.record.sites)

    @property
    def folds(self) -> pd.DataFrame:
        """One row for each fold of a k-fold or holdout evaluation."""
        return _table("fold", self.record.folds)

    @property
    def subgroups(self) -> pd.DataFrame:
        """One row for each subgroup that the study declares."""
        return _table("subgroup", self.record.subgroups)

    @property
    def curves(self) -> pd.DataFrame:
        """The training losses: one row for each job and round. ``held_out`` is empty for the final model."""
        return curve_table(self.record)

    @property
    def selection(self) -> pd.DataFrame:
        """What the inner folds chose: one row for each job, or none. ``held_out`` is empty for the final model."""
        return choice_table(self.record)

    @property
    def membership(self) -> pd.Series[Any]:
        """How well an attack on the fold models tells who was trained on."""
        if not self.record.membership:
            raise BrainibError("This run is from a version without the membership check. Start a new run.")
        return pd.Series(self.record.membership.model_dump(), name="membership")

    @property
    def edges(self) -> pd.DataFrame:
        """Every edge, the most important first."""
        return self.explanations["edges"]

    @cached_property
    def explanations(self) -> dict[str, pd.DataFrame]:
        """The tables of ``explanations/``, by name."""
        from brainib_server.report.edge_tables import explanation_tables

        if not (tables := explanation_tables(load_run(self._paths))):
            raise BrainibError("This run has no explanations. Repeat it without --no-explain.")
        return tables

    @property
    def exclusions(self) -> pd.DataFrame:
        """Every subject, row or file that was left out, with the reason. Subject-level: do not share."""
        if not self._paths.sites.exists():
            raise BrainibError("This run has no list of exclusions. Each site keeps its own: see exclusion_counts.")
        return pd.read_csv(self._paths.sites / EXCLUSIONS, dtype=str, keep_default_na=False)

    @property
    def table_one(self) -> pd.DataFrame:
        """Size, age and sex by site and class, and last the totals. ``note`` says why a figure is missing."""
        return TableOne(*self._census()).frame().set_index(["site", "class"])

    @property
    def exclusion_counts(self) -> pd.DataFrame:
        """One row for each site: the subjects that it left out, by reason, as they passed its release gate."""
        run, census = self._census()
        return exclusions_by_site(census, run.study.min_group).set_index("site")

    def _census(self) -> tuple[Run, Census]:
        if self.record.privacy:
            raise BrainibError("In a study with differential privacy the sites send no such figures.")
        if not (run := load_run(self._paths)).census:
            raise BrainibError("This run is from a version whose sites sent no such figures. Start a new run.")
        return run, run.census

    def __repr__(self) -> str:
        overall = self.record.overall
        return f"<Results of {self.record.model} in {self.folder}: n={overall.n}, auc={overall.auc}>"
