"""The people whom the guarantee protects, each read and judged with no regard to anyone else."""

from collections import defaultdict
from typing import NamedTuple

from brainib_client.cohort import Cohort
from brainib_client.identifiers import subject_key
from brainib_client.inputs import Edges, connectivity
from brainib_client.table import is_missing, value_key
from brainib_core.protocol.study import Study

_KEPT_BYTES = 200_000_000


class Person(NamedTuple):
    """A subject. ``name`` is the same whoever else is in the cohort, and however their ID is spelt."""

    name: str
    row: int
    positive: bool


class People:
    """A cohort by family, which is one person unless there is a group column. The first features are kept."""

    def __init__(self, cohort: Cohort, study: Study) -> None:
        self.families = defaultdict[str, list[Person]](list)
        groups = cohort.cells(cohort.codes.group) if cohort.codes.group else [""] * len(cohort.rows)
        for row, positive, group in zip(cohort.rows.tolist(), cohort.labels.tolist(), groups, strict=True):
            person = Person(f"subject {subject_key(cohort.store.manifest.subjects[row].id)}", row, positive)
            self.families[person.name if is_missing(group) else f"group {value_key(group)}"].append(person)
        self._study, self._stored = study, [cohort.store.connectivity(view) for view in study.stored_views]
        self._features: dict[int, Edges] = {}

    def read(self, person: Person) -> tuple[Edges, Edges]:
        """Return a person's Fisher z and unscaled features. Call it on one of the engine's workers."""
        views = [edges[[person.row]] for edges in self._stored]
        features = self._features.get(person.row) or connectivity(self._study, views)
        if 4 * sum(self._study.edges) * len(self._features) < _KEPT_BYTES:
            self._features[person.row] = features
        return views, features
