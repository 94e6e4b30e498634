"""A site's private keys. They are made at the site and never leave it."""

import hmac
import secrets
from functools import cached_property
from typing import Literal

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import BaseModel, Field

from brainib_core.protocol.identity import NODE_CURVE, Card, Key, digest_of


def _new_node_key() -> str:
    return f"{ec.generate_private_key(NODE_CURVE).private_numbers().private_value:064x}"


class SiteKeys(BaseModel):
    """``keys.json``. ``secret`` keys the pseudonyms by which the site's own records refer to subjects."""

    version: Literal[1] = 1
    name: str
    signing: Key = Field(repr=False)
    agreement: Key = Field(repr=False)
    node: Key = Field(repr=False)
    secret: Key = Field(repr=False)

    @classmethod
    def generate(cls, name: str) -> SiteKeys:
        """Make new keys."""
        signing, agreement, secret = (secrets.token_hex(32) for _ in range(3))
        return cls(name=name, signing=signing, agreement=agreement, node=_new_node_key(), secret=secret)

    @cached_property
    def signing_key(self) -> Ed25519PrivateKey:
        """Signs replies, the card and the audit log."""
        return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(self.signing))

    @cached_property
    def agreement_key(self) -> X25519PrivateKey:
        """Agrees masks with each peer."""
        return X25519PrivateKey.from_private_bytes(bytes.fromhex(self.agreement))

    @cached_property
    def node_key(self) -> ec.EllipticCurvePrivateKey:
        """Admits the site to the SuperLink."""
        return ec.derive_private_key(int(self.node, 16), NODE_CURVE)

    @cached_property
    def card(self) -> Card:
        """The public halves. Ed25519 is deterministic, so it is always the same."""
        point = serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
        public = {
            "signing_key": self.signing_key.public_key().public_bytes_raw().hex(),
            "agreement_key": self.agreement_key.public_key().public_bytes_raw().hex(),
            "node_key": self.node_key.public_key().public_bytes(*point).hex(),
        }
        signature = self.signing_key.sign(digest_of("card", self.name, *public.values()))
        return Card.model_validate(public | {"name": self.name, "signature": signature.hex()})

    def study_secret(self, study_id: str) -> bytes:
        """Return the key of a private study's noise and sampling."""
        return hmac.digest(bytes.fromhex(self.secret), digest_of("noise", study_id), "sha256")

    def pseudonym(self, *parts: str) -> str:
        """Return a token that only this site can connect with ``parts``."""
        return hmac.digest(bytes.fromhex(self.secret), digest_of("pseudonym", *parts), "sha256")[:16].hex()
