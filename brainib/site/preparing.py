"""Building a hospital's store from its files, and erasing a subject from it."""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path

from brainib import sources
from brainib.display import Display
from brainib.site import FOLDER
from brainib.site.data import SiteData, in_site_terms, read_data
from brainib.views import Formats, site_reader, with_atlases
from brainib_client.cache import Cache, keep_only
from brainib_client.consent import erasure
from brainib_client.exclusions import Exclusion
from brainib_client.finding.views import find_views
from brainib_client.folder import SiteFolder
from brainib_client.layout import ViewFormat
from brainib_client.lists import QUALITY_PAGE, write_site_lists
from brainib_client.participants import Participant
from brainib_client.prepare import prepare_store
from brainib_client.store import Store, Subject
from brainib_client.table import Row, Table, column_key, value_key
from brainib_core.errors import BrainibError, listed
from brainib_core.threads import steady_pool


def prepare(*, workers: int | None = None, folder: str | Path = FOLDER, quiet: bool = False) -> Store:
    """Read the files that ``site.toml`` names into the site's store, which replaces any earlier one.

    A file that has not changed since it was last read, even by a run that was interrupted, is not read again.
    """
    site, display, done = SiteFolder.open(folder), Display(quiet), itertools.count(1)
    data, settings = read_data(site), site.settings()
    if not (data.scans and data.participants):
        raise BrainibError(f"Say where the files are: set data.scans and data.participants in {site.settings_file}.")
    if workers is not None and workers < 1:
        raise BrainibError(f"--workers is {workers}. Give 1 or more.")
    with site.editing(), in_site_terms(site), steady_pool(workers) as pool:
        forgotten = site.forgotten()
        people, formats, left_out = _find(site, data, forgotten, display)
        reader = site_reader(formats, settings.graphs, settings.denoising, data, site.keys.name)
        keep_only(site.cache_path, {site.pseudonym(person.id) for person in people})

        def cache_of(subject: str) -> Cache:
            return Cache(site.cache_path / site.pseudonym(subject))

        def is_barred(subject: Subject) -> bool:
            return bool(site.pseudonyms(subject) & forgotten)

        with display.progress("Reading scans", len(people)) as update, site.new_store() as path:
            store = prepare_store(path, people, reader, cache_of, pool, lambda: update(next(done)), left_out, is_barred)
            if not store.manifest.subjects:
                display.exclusions(store.manifest.exclusions, None)
                case = next(reversed(store.manifest.exclusions), None)
                example = f" For example, {case.reason}: {case.detail}." if case else ""
                raise BrainibError(f"No scan can be used, so the store was left as it was.{example}")
            write_site_lists(store)
        store = site.store()
    manifest = store.manifest
    site.audit.add("prepared", group=len(manifest.subjects))
    regions = listed(view.regions for view in manifest.views)
    display.say(f"Stored {len(manifest.subjects)} subjects with {regions} regions in {store.path}.")
    display.exclusions(manifest.exclusions, store.path)
    display.say(f"Check the scans' quality in {store.path / QUALITY_PAGE}.")
    return store


def forget(subject: str, *, folder: str | Path = FOLDER, quiet: bool = False) -> list[str]:
    """Erase a subject from the site's store for good, and return the IDs of the studies whose cohort had them."""
    site, display = SiteFolder.open(folder), Display(quiet)
    references = list(site.references.glob("*"))
    affected = erasure.forget(site, subject)
    display.say(f"Erased {subject} from {site.path}. `brainib site prepare` will not read them again.")
    for approval in affected:
        study = approval.proposal.study
        fate = (
            "sums that include them have been released. Ask the coordinator to discard its models, and for a new run"
            if approval.summed
            else "no sum has been released. Ask the coordinator for a new run"
        )
        fate += ", which spends budget again" * bool(study.privacy and approval.released)
        display.say(f"  Study {approval.id} ({study.label.positive} against {study.label.negative}): {fate}.")
    if not affected:
        display.say("No approved study included them.")
    if any(not path.exists() for path in references):
        display.say("Frozen reference statistics included them. `brainib site predict` will fit new ones.")
    display.say("The scan files, the participants table, saved predictions and backups are yours to change.")
    return [approval.id for approval in affected]


def _find(
    site: SiteFolder, data: SiteData, forgotten: set[str], display: Display
) -> tuple[list[Participant], list[ViewFormat], list[Exclusion]]:
    name, table_path = site.keys.name, located(site, data.participants or "")
    table, id_column = sources.open_table(table_path, data)
    site_of = own_rows(table, data, name)
    if others := sum(site_of(row) not in (name, "") for row in table.rows):
        display.say(f"{others} rows of {table_path.name} belong to other sites, and are not read.")
    skip = [table_path, site.path, *(located(site, atlas) for atlas in data.atlas_files)]
    views = with_atlases(find_views([located(site, path) for path in data.scans], skip, data.choice), data)
    sites, exclusions = sources.find_subjects(table, id_column, site_of, views, name)
    people = [person for person in sites.get(name, []) if site.pseudonym(person.id) not in forgotten]
    if not people:
        raise BrainibError(f"No subject of {name} in {table_path.name} has a scan. Check --scans.")
    left_out = [case for case in (*exclusions[""], *exclusions[name]) if not erasure.concerns(case, site, forgotten)]
    formats = Formats(data, site.settings().denoising, site.path).of_sites(views, {name: people})
    return people, _in_order(formats, data, site), left_out


def located(site: SiteFolder, path: str) -> Path:
    return site.path / Path(path).expanduser()


def own_rows(table: Table, data: SiteData, name: str) -> Callable[[Row], str]:
    """Return the function from a row to its site. Only a table that lists several sites is split."""
    if not (column := sources.site_column(table, data)):
        return lambda row: name
    site_of = sources.site_namer(table.rows, column, data)
    found = {site_of(row) for row in table.rows} - {""}
    if len(found) < 2:
        return lambda row: name
    if value_key(name) not in map(value_key, found):
        raise BrainibError(
            f"The column {column} of {table.path.name} lists the sites {listed(sorted(found))}, and none is {name}. "
            f'Name those that are yours in site.toml, under [data.merge_sites]: "{min(found)}" = "{name}".'
        )
    return lambda row: name if value_key(site_of(row)) == value_key(name) else site_of(row)


def _in_order(formats: list[ViewFormat], data: SiteData, site: SiteFolder) -> list[ViewFormat]:
    """Put the regions of the views that have these names into the order of ``data.regions``."""
    order = tuple(map(column_key, data.regions))
    fits = [sorted(view.own_order or ()) == sorted(order) for view in formats]
    if order and not any(fits):
        own = next((view.own_order for view in formats if view.own_order), None)
        how = f"They differ in {listed(sorted(set(own) ^ set(order)) or ['a repeated name'], 5)}" if own else ""
        raise BrainibError(
            f"data.regions in {site.settings_file} must list each region that the files name, once. "
            f"{how or 'These files have no names of their own to order, so delete it'}."
        )
    return [
        dataclasses.replace(view, names=order) if order and fit else view
        for view, fit in zip(formats, fits, strict=True)
    ]
