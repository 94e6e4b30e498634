"""What the coordinator signs in a request, and a site in its reply."""

import hashlib

from brainib_core.protocol.identity import digest_of


def request_digest(proposal: str, request: str, weights: bytes) -> bytes:
    """Cover the proposal's ID, and so the run and the roster; the request; and its weights."""
    return digest_of("request", proposal, request, hashlib.sha256(weights).hexdigest())


def reply_digest(request: bytes, vector: bytes) -> bytes:
    """Cover a reply and the digest of the request that it answers."""
    return digest_of("reply", request.hex(), hashlib.sha256(vector).hexdigest())
