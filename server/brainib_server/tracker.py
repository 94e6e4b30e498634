"""Following a deployed study: it records the progress, and says whom the study is waiting for."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path

from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.codes import Code
from brainib_core.protocol.proposal import Proposal, proposal_id
from brainib_core.protocol.requests import Request, Train
from brainib_server.federation import Observer
from brainib_server.folder import CoordinatorFolder
from brainib_server.status import COMPUTING, Progress, SiteProgress, read_status

_SAVE_SECONDS = 0.25
_PATIENCE_SECONDS = 2.0


class Tracker(Observer):
    """With a ``timeout``, it gives up on a site that has owed a reply for that many seconds."""

    def __init__(
        self,
        folder: CoordinatorFolder,
        proposal: Proposal,
        out: Path,
        say: Callable[[str], None],
        timeout: float | None,
    ) -> None:
        self._folder = folder
        self._proposal = proposal
        self._say = say
        self._timeout = timeout
        self._progress = Progress(
            out=str(out.resolve()),
            id=proposal_id(proposal.text()),
            rounds=proposal.study.training.rounds,
            sites={card.name: SiteProgress(card=card) for card in proposal.roster},
        )
        self._said: set[str] = set()
        self._looked = time.time()
        self._round_began: float | None = None
        self._save()

    def answered(self, site: str, request: Request) -> None:
        member = self._progress.sites[site]
        member.approved, member.refusal, member.asked_at = True, None, None
        if isinstance(request, Train) and request.stage in ("selection", "model"):
            member.round = request.round

    def refused(self, site: str, code: Code) -> None:
        member, counts = self._progress.sites[site], self._progress.refusals
        member.refusal, counts[code.name] = code, counts.get(code.name, 0) + 1
        if code in (Code.NOT_APPROVED, Code.WITHDRAWN):
            member.approved = False

    def waiting(self, sites: Collection[str]) -> None:
        now, longest = time.time(), 0.0
        for site in sites:
            member = self._progress.sites[site]
            member.asked_at = member.asked_at or now
            longest = max(longest, now - member.asked_at)
        if now - self._saved > _SAVE_SECONDS:
            self._save()
        if self._timeout is not None and longest > self._timeout:
            raise BrainibError(" ".join([f"Gave up after {self._timeout:g} s.", *self._reasons(computing=True)]))
        if longest > _PATIENCE_SECONDS and now - self._looked > _PATIENCE_SECONDS:
            reasons, self._looked = self._reasons(computing=longest > 600), now
            for reason in sorted(set(reasons) - self._said):
                self._say(reason)
            self._said = set(reasons)

    def completed(self, round_: int, *, selecting: bool) -> None:
        """Note that ``round_`` rounds are done, of the inner folds or of the model."""
        now, progress = time.monotonic(), self._progress
        progress.selecting = selecting
        if self._round_began is None:
            self._folder.note_begun(self._proposal)
        elif round_ > progress.round:
            progress.rounds_timed += 1
            progress.seconds_timed += now - self._round_began
        progress.round, self._round_began = round_, now
        self._said.clear()

    def ended(self, error: str | None) -> None:
        """Note that the study has finished, or why it has not."""
        self._progress.finished, self._progress.error = error is None, error
        self._save()

    def _reasons(self, *, computing: bool) -> list[str]:
        self._save()
        groups = defaultdict(list)
        for name, site in read_status(self._folder).sites.items():
            if site.holding_up and (computing or site.holding_up != COMPUTING):
                groups[site.holding_up].append(name)
        return [
            f"Waiting for {'each of ' * (len(names) > 1)}{listed(names, 20)}: {why}" for why, names in groups.items()
        ]

    def _save(self) -> None:
        partial = self._folder.progress.with_suffix(".partial")  # Too frequent, and too unimportant, to sync.
        partial.write_text(self._progress.model_dump_json(), encoding="utf-8")
        partial.replace(self._folder.progress)
        self._saved = time.time()
