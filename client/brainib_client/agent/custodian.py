"""What stands between the network and a site's release gate: signatures, approval, replay, masks and audit."""

import gc
import hashlib
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress

from brainib_client.agent.full_disk import FullDisk
from brainib_client.agent.metrics import SiteMetrics
from brainib_client.agent.session import Session, enforce
from brainib_client.consent import rules
from brainib_client.consent.approvals import Approvals, parse_proposal
from brainib_client.folder import SiteFolder
from brainib_core.documents import MAX_DOCUMENT_BYTES
from brainib_core.files import is_disk_full
from brainib_core.logs import log
from brainib_core.protocol.codes import ADVICE, Code, Refusal
from brainib_core.protocol.identity import is_signed
from brainib_core.protocol.proposal import proposal_id
from brainib_core.protocol.requests import PerSite
from brainib_core.protocol.signatures import reply_digest, request_digest
from brainib_core.training.hardware import Hardware

_REPEAT_SECONDS = 600


class Custodian:
    """Answers the coordinator in the site's kit, for approved studies only. One study is loaded at a time."""

    def __init__(self, folder: SiteFolder, hardware: Hardware, metrics: SiteMetrics) -> None:
        self._folder = folder
        self._hardware = hardware
        self._metrics = metrics
        self._coordinator = folder.kit().signing_key
        self._approvals = Approvals(folder)
        self._full_disk = FullDisk(folder, metrics)
        self._session: Session | None = None
        self._refusal: dict[str, object] = {}
        self._refused_at, self._repeats = 0.0, 0

    def answer(self, record: Mapping[str, object]) -> dict[str, bytes]:
        """Return the fields of a reply, or raise. Either way the audit log has it first, but for DISK_FULL."""
        about: dict[str, object] = {}
        with self._full_disk.as_refusal():
            try:
                return self._answer(record, about)
            except Refusal as refusal:
                self.note_refusal(refusal, about)
                raise
            except Exception as error:
                if not is_disk_full(error):
                    self.note_refusal(Refusal(Code.SITE_FAILURE), about)
                raise

    def turn_away(self, refusal: Refusal) -> None:
        """Audit the refusal of a message that is no request, if the disk has room."""
        with suppress(Refusal), self._full_disk.as_refusal():
            self.note_refusal(refusal, {})

    def note_refusal(self, refusal: Refusal, about: Mapping[str, object]) -> None:
        """Audit a refusal. A coordinator that waits asks every few seconds, so repeats are counted instead."""
        self._metrics.refusals.labels(refusal.code.name).inc()
        entry = {**about, "code": refusal.code.name}
        if entry == self._refusal:
            self._repeats += 1
            if time.monotonic() - self._refused_at > _REPEAT_SECONDS:
                self._note_repeats()
            return
        self._note_repeats()
        self._folder.audit.add("refusal", **entry)
        self._refusal = entry
        log.warning("Refused with %s: %s", refusal.code.name, refusal.explanation or ADVICE[refusal.code])

    def tidy(self) -> None:
        """Drop the graphs of a study that was withdrawn or whose data have changed."""
        if self._session and not self._session.is_current():
            self._unload()

    def close(self) -> None:
        """Stop the workers and complete the audit log."""
        self._unload()
        with suppress(Refusal), self._full_disk.as_refusal():
            self._note_repeats()
            self._full_disk.audit()

    def _answer(self, record: Mapping[str, object], about: dict[str, object]) -> dict[str, bytes]:
        proposal, text, payload = (record.get(field) for field in ("proposal", "request", "weights"))
        if not (isinstance(proposal, str) and isinstance(text, str) and isinstance(payload, bytes)):
            raise Refusal(Code.MALFORMED_REQUEST)
        if max(len(proposal), len(text)) > MAX_DOCUMENT_BYTES:
            raise Refusal(Code.TOO_LARGE)
        study_id = proposal_id(proposal)
        digest = request_digest(study_id, text, payload)
        about.update(study=study_id, bytes=len(text) + len(payload), digest=digest.hex())
        if not is_signed(self._coordinator, record.get("signature"), digest):
            raise Refusal(Code.BAD_SIGNATURE)
        session = self._open(study_id, proposal)
        request, weights = session.site.gate.admit(text, payload)
        place = session.place(request)
        about.update(type=place.kind, round=place.round, chunk=place.chunk)
        vector = session.replies.replay(place, digest)
        replayed = vector is not None
        self._note_repeats()
        self._refusal = {}
        self._folder.audit.add("request", **about)
        if vector is None:
            with self._metrics.seconds.labels(place.kind).time():
                try:
                    vector = session.mask(request, digest, session.site.reply(request, weights))
                except Refusal as refusal:
                    if refusal.code == Code.NOT_FINITE:
                        session.replies.close()
                    raise
        with self._folder.lock:
            if not session.is_current():  # A withdrawal or an erasure holds at once. The coordinator asks again.
                raise Refusal(Code.STOPPED, "The approval, the policy or the store changed during the round.")
            if not replayed:
                session.mark_released(request)
            with nullcontext() if replayed else session.replies.keeping(place, digest, vector):
                self._full_disk.audit()
                self._folder.audit.add(
                    "replay" if replayed else "release",
                    **about | {"bytes": len(vector), "digest": hashlib.sha256(vector).hexdigest()},
                    group=session.site.group_size(request),
                    masked=not isinstance(request, PerSite) and len(session.approval.proposal.roster) > 1,
                )
        self._metrics.released(place, replayed)
        return {"vector": vector, "signature": self._folder.keys.signing_key.sign(reply_digest(digest, vector))}

    def _open(self, study_id: str, text: str) -> Session:
        self.tidy()
        if self._session and self._session.approval.id == study_id:
            return self._session
        proposal, folder = parse_proposal(text), self._folder
        with folder.lock:
            approval = self._approvals.get(study_id)
            if not approval or approval.coordinator != self._coordinator:
                enforce(rules.roster_objection(proposal, folder.keys.card, self._approvals.all()))
                self._approvals.offer(text)
                enforce(rules.model_objection(proposal.study))
                enforce(rules.data_objection(proposal.study, folder.store().manifest) if folder.has_store() else None)
                raise Refusal(Code.NOT_APPROVED, f"Study {study_id} awaits a decision. Run `brainib site approve`.")
            if approval.withdrawn_at:
                raise Refusal(Code.WITHDRAWN, f"The approval of study {study_id} has been withdrawn.")
            self._unload()
            self._session = Session(folder, approval, self._hardware)
        return self._session

    def _unload(self) -> None:
        if self._session:
            self._session.close()
            self._session = None
            gc.collect()  # Its subjects' arrays, and the files behind them, must not wait for the collector.

    def _note_repeats(self) -> None:
        if self._repeats:
            self._folder.audit.add("refusal", **self._refusal, repeats=self._repeats)
        self._refused_at, self._repeats = time.monotonic(), 0
