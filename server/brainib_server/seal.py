"""The coordinator's side of signed messages."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import ConfigRecord

from brainib_core.errors import BrainibError
from brainib_core.protocol.identity import is_signed
from brainib_core.protocol.proposal import Proposal, proposal_id
from brainib_core.protocol.signatures import reply_digest, request_digest


class Seal:
    """Signs the requests of one proposal, and checks replies against its roster."""

    def __init__(self, proposal: Proposal, key: Ed25519PrivateKey) -> None:
        self._text = proposal.text()
        self._id = proposal_id(self._text)
        self._keys = {card.name: card.signing_key for card in proposal.roster}
        self._key = key
        self.min_sites = proposal.min_sites

    def sign(self, record: ConfigRecord, request: str, weights: bytes) -> bytes:
        """Add the proposal and the signature to a request's record, and return the request's digest."""
        digest = request_digest(self._id, request, weights)
        record.update(proposal=self._text, signature=self._key.sign(digest))
        return digest

    def verify(self, site: str, request: bytes, vector: bytes, signature: object) -> None:
        """Refuse a reply unless this site signed it for this request."""
        if not is_signed(self._keys[site], signature, reply_digest(request, vector)):
            raise BrainibError(
                f"A reply from site {site} is not signed with the key on its card, so it was altered or forged. "
                "Find out why, then resume."
            )
