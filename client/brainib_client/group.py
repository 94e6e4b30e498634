"""The subjects whom a site scores or trains on, read out of its store."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainib_client.cohort import Cohort
from brainib_client.inputs import Edges, copy_rows
from brainib_client.scratch import Scratch
from brainib_core.connectome.connectivity import hide_rare_edges, observers
from brainib_core.protocol.study import Study


class Group(NamedTuple):
    """Some of a site's subjects, apart from the store. ``digests`` are of each one's scans in the study.

    ``secrets`` come from all their stored scans, and so are the same whichever views a study uses.
    """

    edges: Edges
    labels: NDArray[np.bool_]
    digests: list[list[str]]
    secrets: list[str]
    blocks: NDArray[np.intp]
    subgroups: NDArray[np.intp]
    families: NDArray[np.intp]
    covariates: NDArray[np.float64]
    scratch: Scratch

    @classmethod
    def of(cls, cohort: Cohort, members: NDArray[np.intp], study: Study) -> Group:
        """Read these members of a cohort, less the edges that too few of them have."""
        rows, stored, none = cohort.rows[members], cohort.store.manifest.subjects, np.full(len(members), -1)
        digests = [[stored[row].scans[view].digest for view in study.stored_views] for row in rows]
        blocks, subgroups = (none if own is None else own[members] for own in (cohort.blocks, cohort.subgroups))
        secrets, families = [min(scan.digest for scan in stored[row].scans) for row in rows], cohort.families()[members]
        scratch = Scratch(cohort.store.path.parent)  # The store's own folder can be replaced at any time.
        views = [copy_rows(cohort.store.connectivity(view), rows, scratch) for view in study.stored_views]
        for edges in views:
            hide_rare_edges(edges, study.min_group, families)
        labels, covariates = cohort.labels[members], cohort.covariates()[members]
        return cls(views, labels, digests, secrets, blocks, subgroups, families, covariates, scratch)

    def shared_by(self, members: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Count, for all views' edges, the people among these members who have each."""
        return np.concatenate([observers(edges, self.families, members) for edges in self.edges])
