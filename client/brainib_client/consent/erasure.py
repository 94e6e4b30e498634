"""Erasing a subject from everything that a site keeps."""

import re
import shutil
from collections.abc import Collection

from brainib_client.cache import Cache
from brainib_client.consent.approvals import Approval, Approvals
from brainib_client.exclusions import Exclusion
from brainib_client.folder import SiteFolder
from brainib_client.identifiers import keys_in
from brainib_client.lists import write_site_lists
from brainib_client.reference import references_with
from brainib_client.store import Store
from brainib_core.errors import BrainibError
from brainib_core.files import is_present, write_atomically


class _Pseudonyms:
    """Stands in for a set of subject keys, of which only the pseudonyms are known."""

    def __init__(self, folder: SiteFolder, tokens: Collection[str]) -> None:
        self._folder = folder
        self._tokens = tokens

    def __contains__(self, key: object) -> bool:
        return isinstance(key, tuple) and self._folder.keys.pseudonym("subject", *key) in self._tokens


def mentions(text: str, folder: SiteFolder, tokens: Collection[str]) -> bool:
    """Say whether a text, such as a path or a log's line, has the ID of one of these subjects in it."""
    known = _Pseudonyms(folder, tokens)
    return bool(tokens) and any(keys_in(part, known) for part in (text[:300], *re.split(r"[\s,;:/\\]+", text)))


def concerns(exclusion: Exclusion, folder: SiteFolder, tokens: Collection[str]) -> bool:
    """Say whether an exclusion is about one of these subjects, or names one in a file's name or as a duplicate."""
    if folder.pseudonym(exclusion.subject) in tokens:
        return True
    about_others = not exclusion.subject or exclusion.reason == "duplicate scan"
    return about_others and mentions(exclusion.detail, folder, tokens)


def forget(folder: SiteFolder, subject_id: str) -> list[Approval]:
    """Erase a subject, bar them from future stores, and return the approvals whose cohort had them.

    Their scans identify them too, under a second ID or an earlier one.
    """
    token, approvals = folder.pseudonym(subject_id), Approvals(folder)
    with folder.editing(), folder.lock:
        store, register = folder.store() if folder.has_store() else None, approvals.all()
        subjects, exclusions = (store.manifest.subjects, store.manifest.exclusions) if store else ([], [])
        stored = [folder.pseudonyms(subject) for subject in subjects]
        approved = [member.scans for approval in register if (member := approval.members.get(token))]
        own = [tokens for tokens in stored if token in tokens] + approved
        listed = any(case.subject and folder.pseudonym(case.subject) == token for case in exclusions)
        referenced = any(not path.name.startswith(".") for path in references_with(folder, {token}))
        cached = is_present(folder.cache_path / token)  # A prepare may have been interrupted.
        if not (own or cached or listed or referenced or token in folder.forgotten()):
            raise BrainibError(f"No subject of this site has the ID {subject_id}. Look for it in {folder.store_path}.")
        gone = {token}.union(*own)
        gone = gone.union(*(tokens for tokens in stored if tokens & gone))
        folder.add_forgotten(gone)  # First: from here on nothing about them is released, even after a kill.
        for path in references_with(folder, gone):  # Less the others' scans, the statistics would be theirs.
            path.unlink()
        folder.discard_unfinished_store()
        for who in gone:
            Cache(folder.cache_path / who).erase()
        rows, affected = [row for row, tokens in enumerate(stored) if not tokens & gone], []
        for approval in register:
            if theirs := [who for who, m in approval.members.items() if gone & {who, *(m.scans if m else ())}]:
                approval.members |= dict.fromkeys(theirs)
                approvals.save(approval)
                affected.append(approval)
                # The run can never be answered again, so its stored sums have no further use.
                shutil.rmtree(approvals.file(approval.id).with_name("replies"), ignore_errors=True)
        if store:
            _rewrite(folder, store, rows, [case for case in exclusions if not concerns(case, folder, gone)])
        if is_present(folder.error_log):
            lines = folder.error_log.read_text(encoding="utf-8").splitlines(keepends=True)
            write_atomically(folder.error_log, "".join(line for line in lines if not mentions(line, folder, gone)))
        folder.audit.add("forgot", group=1, studies=[approval.id for approval in affected])
    return affected


def _rewrite(folder: SiteFolder, store: Store, rows: list[int], exclusions: list[Exclusion]) -> None:
    manifest = store.manifest
    kept = manifest.model_copy(update={"subjects": [manifest.subjects[row] for row in rows], "exclusions": exclusions})
    views = range(len(manifest.views))
    series, edges = [store.timeseries(view) for view in views], [store.connectivity(view) for view in views]
    with folder.new_store() as path:
        with Store.writing(path, kept) as append:
            for row in rows:
                append([view[row] for view in series], [view[row] for view in edges])
        write_site_lists(Store(path))
