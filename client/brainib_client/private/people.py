"""The people whom the guarantee protects, each read and judged with no regard to anyone else."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainib_client.cohort import Cohort
from brainib_client.inputs import Edges, connectivity
from brainib_client.table import is_missing, value_key
from brainib_core.protocol.study import Study

_KEPT_BYTES = 200_000_000


class Person(NamedTuple):
    """A subject, or all who share a value of the group column. ``name`` is the same whoever else is in the cohort."""

    name: str
    rows: NDArray[np.intp]
    labels: NDArray[np.bool_]


class People:
    """A cohort, person by person. The first features are kept between requests, and the rest are computed again."""

    def __init__(self, cohort: Cohort, study: Study) -> None:
        subjects, places = cohort.store.manifest.subjects, defaultdict(list)
        groups = cohort.cells(cohort.codes.group) if cohort.codes.group else [""] * len(cohort.rows)
        for at, (row, group) in enumerate(zip(cohort.rows, groups, strict=True)):
            places[f"subject {subjects[row].id}" if is_missing(group) else f"group {value_key(group)}"].append(at)
        self.all = [Person(name, cohort.rows[own], cohort.labels[own]) for name, own in places.items()]
        self._study, self._stored = study, [cohort.store.connectivity(view) for view in study.stored_views]
        self._features: dict[str, Edges] = {}

    def read(self, person: Person) -> tuple[Edges, Edges]:
        """Return a person's Fisher z and unscaled features. Call it on one of the engine's workers."""
        views = [edges[person.rows] for edges in self._stored]
        features = self._features.get(person.name) or connectivity(self._study, views)
        if 4 * sum(self._study.edges) * len(self._features) < _KEPT_BYTES:
            self._features[person.name] = features
        return views, features
