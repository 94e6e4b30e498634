"""Reading scans as a model needs them, and finding the site's reference scans for it."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

from brainib.configuration import Reading
from brainib.site.data import SiteData, read_data
from brainib.site.listing import Listing, stored_coding
from brainib.views import SURVEYED, Formats, holds_several_atlases, site_reader, with_atlases
from brainib_client.consent import erasure, rules
from brainib_client.consent.approvals import Approvals
from brainib_client.covariates import Coding
from brainib_client.engine import Engine
from brainib_client.exclusions import Exclusion
from brainib_client.finding.runs import combined
from brainib_client.finding.views import ScanFiles
from brainib_client.folder import SiteFolder
from brainib_client.identifiers import possible_keys
from brainib_client.layout import ViewFormat
from brainib_client.new_scans import NewSubject, by_subject, model_views, read_subject, scan_views
from brainib_client.reference import MIN_REFERENCE_SCANS, Reference, freeze, frozen
from brainib_client.scoring import fit_reference
from brainib_client.scratch import Scratch
from brainib_client.store import region_digest
from brainib_client.table import column_key
from brainib_core.errors import BrainibError
from brainib_core.model_header import Header
from brainib_core.protocol.study import Study


def read_scans(
    site: SiteFolder, header: Header, paths: Sequence[Path], listing: Listing, pool: Executor
) -> tuple[list[NewSubject], list[Exclusion]]:
    """Return the usable subjects in these files or folders, and the reasons for the rest."""
    study, forgotten = header.study, site.forgotten()
    data = read_data(site)
    views = _views(scan_views(paths, [site.path, *filter(None, [listing.path])], data.choice), study, data)
    judge = Formats(data, study.denoising, site.path)
    formats = [_view_format(site, data, study, at, view, judge) for at, view in enumerate(views)]
    reader = site_reader(formats, study.graphs, study.denoising, data, site.keys.name)
    _check_order(site, header, region_digest([view_format.own_order for view_format in formats]))
    files, usable, left_out = by_subject(views), [], []
    for read in pool.map(lambda name: read_subject(name, files[name], reader), files):
        if isinstance(read, Exclusion):
            left_out.append(read)
        elif site.pseudonyms(read.subject) & forgotten or erasure.mentions(read.subject.id, site, forgotten):
            left_out.append(Exclusion(read.subject.id, "forgotten", "this site has erased them"))
        else:
            runs = combined(files[read.subject.id][0]) or ()
            usable.append(read._replace(files=views[0]._replace(runs=list(runs))))
    return usable, left_out


def site_reference(
    site: SiteFolder,
    header: Header,
    paths: Sequence[Path],
    listing: Listing,
    pool: Executor,
    engine: Engine,
    *,
    refit: bool,
) -> Reference:
    """Return the site's statistics for a model, fitting and freezing them the first time."""
    study = header.study
    with site.editing():
        before = None if refit else frozen(site, study.digest())
        if before and before.pseudonyms & site.forgotten():  # An erasure was interrupted.
            before = None
        if before and study.features.regress and not before.adjustment:
            before = None
        if before and not paths:
            return before
        if paths:
            subjects, trained, coding = read_scans(site, header, paths, listing, pool)[0], False, None
        else:
            subjects, trained, coding = _stored(site, header)
        subjects = list({one.subject.scans[0].digest: one for one in subjects}.values())  # A copy counts once.
        if len(subjects) < (study.min_group if trained else max(MIN_REFERENCE_SCANS, study.min_group)):
            needing = "Subgraphs need" if study.features.harmonize == "pooled" else "The model needs"
            raise BrainibError(
                f"{needing} this site's own mean and spread of each edge, from {MIN_REFERENCE_SCANS} reference "
                f"scans or more, and there are {len(subjects)} usable ones. Give --reference a folder of scans from "
                "the same scanner. They need no labels, and should mix patients and controls as training did."
            )
        tokens = set[str]().union(*(site.pseudonyms(one.subject) for one in subjects))
        names = (key for one in subjects for key in possible_keys(one.subject.id)) if paths else ()
        named = {site.keys.pseudonym("subject", *key) for key in names}  # So that `site forget ID` finds a file.
        if before and not (tokens <= before.pseudonyms and before.subjects == len(subjects)):
            raise BrainibError(
                f"This site's statistics for the model are frozen, from {before.subjects} other scans. Leave "
                "--reference out, or add --refit: new scores will then not be comparable with earlier ones."
            )
        if before:
            return before
        if not coding:
            subjects, coding = listing.reference(subjects)
        (fitted,) = engine.run(
            lambda members: fit_reference(study, members, coding, tokens | named, Scratch(site.path)), [subjects]
        )
        freeze(site, study, fitted)
        site.audit.add("referenced", group=len(subjects))
        return fitted


def _stored(site: SiteFolder, header: Header) -> tuple[list[NewSubject], bool, Coding | None]:
    """Return the store's subjects, whether they are those with whom the site trained this model, and their codes."""
    with site.lock:
        if not site.has_store():
            return [], False, None
        store, study, forgotten = site.store(), header.study, site.forgotten()
        if objection := rules.data_objection(study, store.manifest):
            raise BrainibError(f"The store cannot be the reference, so give --reference. {objection.explanation}")
        _check_order(site, header, store.manifest.region_digest())
        cohorts = [one.members for one in Approvals(site).all() if one.summed and one.proposal.study == study]
        views = [store.connectivity(at) for at in study.stored_views]
        stored = [
            NewSubject(subject, [edges[row] for edges in views])
            for row, subject in enumerate(store.manifest.subjects)
            if not site.pseudonyms(subject) & forgotten
        ]
    members = [one for one in stored if cohorts and site.pseudonym(one.subject.id) in cohorts[-1]]
    return members or stored, bool(members), stored_coding(site, store.manifest, study) if stored else None


def _views(found: list[ScanFiles], study: Study, data: Reading) -> list[ScanFiles]:
    """Images, and files of several atlases, are read in the site's atlases, or else in the model's."""
    if holds_several_atlases(found, data):
        atlases = ",".join(dict.fromkeys(view.atlas or "none" for view in study.views))
        found = with_atlases(found, data if data.atlas else data.model_copy(update={"atlas": atlases}))
        if len(found) > max(study.stored_views) and study.views[0].position:
            found = [found[at] for at in study.stored_views]
        return model_views(found, study)
    return [
        files._replace(atlas=view.atlas) for files, view in zip(model_views(found, study), study.views, strict=True)
    ]


def _view_format(
    site: SiteFolder, data: SiteData, study: Study, at: int, files: ScanFiles, judge: Formats
) -> ViewFormat:
    view = study.views[at]
    found = judge.of_runs(files._replace(name=view.name), [files.runs], SURVEYED, view.regions)
    if view.atlas and found.parcels and found.view.atlas != view.atlas:
        raise BrainibError(f"The model reads {view.atlas}, and data.atlas in {site.settings_file} is another atlas.")
    stored = site.store().manifest.region_names[study.stored_views[at] :][:1] if site.has_store() else []
    for order in (tuple(map(column_key, data.regions)), *stored):
        if order and sorted(order) == sorted(found.own_order or ()):
            return dataclasses.replace(found, names=order)
    return found


def _check_order(site: SiteFolder, header: Header, digest: tuple[int, int]) -> None:
    if header.study.views[0].position:  # The model's digest covers views that it does not read.
        return
    if any(digest) and any(header.region_digest) and digest != header.region_digest:
        raise BrainibError(
            "These scans name other regions than the model was trained on, or have them in another order. Ask the "
            f"consortium for its order, and set data.regions in {site.settings_file}."
        )
