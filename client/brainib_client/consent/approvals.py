"""The studies that a site has been offered, and those that it has approved."""

import json
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from brainib_client.census import Told
from brainib_client.cohort import LabelCodes
from brainib_client.consent.members import Members
from brainib_client.folder import SiteFolder
from brainib_core.documents import read_stored
from brainib_core.errors import BrainibError
from brainib_core.files import is_present, replacing, sync_folder, write_atomically
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.proposal import SOFTWARE, Proposal, proposal_id

MAX_OFFERS = 20


class Approval(BaseModel):
    """``studies/ID/approval.json``. ``exposed`` records that the site accepted a sum over too few sites.

    ``released`` is set before anything about the cohort leaves, even its size, and ``summed`` before the first sum.
    ``told`` has what Table 1 and the counts of exclusions were made from, for later studies to keep their distance.
    """

    version: Literal[1] = 1
    text: str
    coordinator: str
    codes: LabelCodes
    members: Members
    exposed: bool
    approved_at: datetime
    withdrawn_at: datetime | None = None
    released: bool = False
    summed: bool = False
    told: Told = Told()

    @cached_property
    def id(self) -> str:
        """The proposal's hash."""
        return proposal_id(self.text)

    @cached_property
    def proposal(self) -> Proposal:
        """The study and the roster."""
        return Proposal.model_validate_json(self.text)


def parse_proposal(text: str) -> Proposal:
    """Read a proposal that this version can serve, or refuse it."""
    try:
        if json.loads(text)["software"] != SOFTWARE:
            raise Refusal(Code.OTHER_VERSION)
        proposal = Proposal.model_validate_json(text)
    except ValueError, KeyError, TypeError, RecursionError, ValidationError:
        raise Refusal(Code.MALFORMED_REQUEST) from None
    if proposal.text() != text:  # One spelling, so that the hash pins every value and leaves none to a default.
        raise Refusal(Code.MALFORMED_REQUEST)
    return proposal


class Approvals:
    """The site's register of studies. An approval is never deleted, since it records what was released."""

    def __init__(self, folder: SiteFolder) -> None:
        self._folder = folder

    def file(self, study_id: str) -> Path:
        """Return where an approval lies."""
        return self._folder.studies / study_id / "approval.json"

    def get(self, study_id: str) -> Approval | None:
        """Return an approval, withdrawn or not."""
        return read_stored(Approval, self.file(study_id)) if is_present(self.file(study_id)) else None

    def all(self) -> list[Approval]:
        """Return every approval, oldest first."""
        # Not a glob, which skips what it cannot read: the rules across cohorts need every earlier study.
        studies = self._folder.studies.iterdir() if is_present(self._folder.studies) else ()
        approvals = filter(None, (self.get(study.name) for study in studies))
        return sorted(approvals, key=lambda approval: approval.approved_at)

    def save(self, approval: Approval) -> None:
        """Record an approval or a change to it. Hold the folder's lock."""
        # A forgotten subject's age and sex go with the rest of their record.
        approval.told = approval.told.renamed({who: who for who, member in approval.members.items() if member})
        self.file(approval.id).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.file(approval.id), approval.model_dump_json())
        sync_folder(self._folder.studies)
        (self._folder.offers / f"{approval.id}.json").unlink(missing_ok=True)

    def withdraw(self, study_id: str) -> None:
        """Stop answering for a study. A reply that is being computed is not sent."""
        with self._folder.lock:
            if not (approval := self.get(study_id)):
                raise BrainibError(f"This site has not approved {study_id}.")
            approval.withdrawn_at = datetime.now(UTC)
            self.save(approval)
            self._folder.audit.add("withdrawn", study=study_id)

    def decline(self, study_id: str) -> None:
        """Drop an offer. It returns if the coordinator is still asking."""
        with self._folder.lock:
            (self._folder.offers / f"{study_id}.json").unlink(missing_ok=True)
            self._folder.audit.add("declined", study=study_id)

    def offers(self) -> dict[str, str]:
        """Return the text of each proposal that awaits a decision, by ID, newest first."""
        with self._folder.lock:
            paths = sorted(self._folder.offers.glob("[0-9a-f]*.json"), key=lambda path: -path.stat().st_mtime_ns)
            return {path.stem: path.read_bytes().decode() for path in paths}

    def offer(self, text: str) -> None:
        """Keep a proposal for ``site approve``, and audit it if it is new."""
        path = self._folder.offers / f"{proposal_id(text)}.json"
        with self._folder.lock:
            if path.exists():
                return
            self._folder.offers.mkdir(exist_ok=True)
            with replacing(path) as partial:
                partial.write_bytes(text.encode())
                self._folder.audit.add("offered", study=path.stem)
            for stale in list(self.offers())[MAX_OFFERS:]:
                path.with_stem(stale).unlink()
