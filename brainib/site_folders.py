"""The simulated hospitals' own files, under a run's ``sites/``: stores, exclusions and quality control."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

from brainib.consortium import Consortium
from brainib_client.cache import Cache, keep_only
from brainib_client.cohort import Cohort, select_cohort
from brainib_client.exclusions import Exclusion
from brainib_client.lists import write_lists
from brainib_client.prepare import prepare_store
from brainib_client.store import MANIFEST, Store
from brainib_core.errors import listed
from brainib_core.files import make_private_folder, safe_file_name
from brainib_server.run_folder import CACHE


def prepare_sites(
    folder: Path, consortium: Consortium, pool: Executor, on_subject: Callable[[], None]
) -> dict[str, Cohort]:
    """Build each site's store from its own participants, or reopen it, and select its cohort."""
    make_private_folder(folder)
    stores = {}

    def token(site: str, subject: str) -> str:
        return safe_file_name(f"{site} {subject}")

    def cache_of(site: str, subject: str) -> Cache:
        return Cache(folder / CACHE / token(site, subject))

    keep_only(folder / CACHE, {token(site, one.id) for site, members in consortium.sites.items() for one in members})
    for site, members in consortium.sites.items():
        path = folder / safe_file_name(site)
        if (path / MANIFEST).exists():
            stores[site] = Store(path)
        else:
            stores[site] = prepare_store(
                path, members, consortium.reader(site), partial(cache_of, site), pool, on_subject
            )
    barred = _scans_at_several_sites(stores)
    return {site: select_cohort(store, consortium.codes[site], barred[site]) for site, store in stores.items()}


def list_exclusions(folder: Path, consortium: Consortium, cohorts: dict[str, Cohort]) -> list[tuple[str, Exclusion]]:
    """Write the lists of exclusions and of scan quality, and return the exclusions with their sites."""
    exclusions = [(site, case) for site, cases in consortium.exclusions.items() for case in cases]
    min_group = consortium.study.min_group
    for site, cohort in cohorts.items():
        exclusions += [(site, case) for case in cohort.exclusions]
        if cohort.people() < min_group:
            why = "site too small", f"fewer than min_group = {min_group} usable subjects; see data.merge_sites"
        elif consortium.study.privacy:  # Noise protects a class of any size.
            continue
        else:
            why = "scored but not trained on", "their class is so small here that they would stand out in the sums"
        subjects, untrained = cohort.store.manifest.subjects, cohort.rows[~cohort.trainable(min_group)]
        exclusions += [(site, Exclusion(subjects[row].id, *why)) for row in untrained]
    exclusions.sort(key=lambda pair: pair[0])
    write_lists(folder, exclusions, (cohort.store for cohort in cohorts.values()))
    return exclusions


def _scans_at_several_sites(stores: dict[str, Store]) -> dict[str, dict[str, Exclusion]]:
    """Bar every copy of a scan that two sites hold: one would train the model that scores the other."""
    holders = defaultdict(list)
    for site, store in stores.items():
        for subject in store.manifest.subjects:
            for scan in subject.scans:
                holders[scan.digest].append((site, subject.id))
    barred: dict[str, dict[str, Exclusion]] = defaultdict(dict)
    for copies in holders.values():
        if len({site for site, _ in copies}) > 1:
            detail = f"{listed(f'{subject} at {site}' for site, subject in copies)} have the same scan; none counts"
            for site, subject_id in copies:
                barred[site][subject_id] = Exclusion(subject_id, "duplicate scan", detail)
    return barred
