"""Who is who: a site's public card, and the kit that tells a site about its coordinator."""

import hashlib
import json
import textwrap
from typing import Annotated, Literal, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import AfterValidator, Field, field_validator, model_validator

from brainib_core.addresses import Address
from brainib_core.protocol.strict import Strict

NODE_CURVE = ec.SECP256R1()


def plain_name(name: str) -> str:
    """Refuse a name that could forge lines on the screen where another party decides what to approve."""
    if not (0 < len(name) <= 100 and name.isprintable() and name == name.strip()):
        raise ValueError("a name is 1 to 100 printable characters on one line, with no space at either end")
    return name


Name = Annotated[str, AfterValidator(plain_name)]
Key = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def digest_of(purpose: str, *parts: str | int) -> bytes:
    """Hash values so that no other list of values, and no other purpose, gives the same bytes."""
    return hashlib.sha256(json.dumps(["brainib-fed 1", purpose, *parts]).encode()).digest()


def is_signed(key: str, signature: object, digest: bytes) -> bool:
    """Check an Ed25519 signature."""
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)).verify(
            signature if isinstance(signature, bytes) else b"", digest
        )
    except InvalidSignature:
        return False
    return True


def _fingerprint(digest: bytes) -> str:
    return " ".join(textwrap.wrap(digest[:16].hex(), 4))


class Card(Strict):
    """A site's name and public keys, signed by itself.

    The keys sign its replies (Ed25519), agree masks with its peers (X25519) and admit it to Flower (P-256).
    """

    format: Literal["brainib-card-1"] = "brainib-card-1"
    name: Name
    signing_key: Key
    agreement_key: Key
    node_key: str = Field(pattern=r"^0[23][0-9a-f]{64}$")
    signature: str = Field(pattern=r"^[0-9a-f]{128}$")

    @model_validator(mode="after")
    def _is_genuine(self) -> Self:
        self.node_pem()
        # This raises for a point of small order, which would make a pair's masks public.
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(self.agreement_key)))
        if not is_signed(self.signing_key, bytes.fromhex(self.signature), self.digest()):
            raise ValueError("the card was altered")
        return self

    def digest(self) -> bytes:
        """Return what the signature covers."""
        return digest_of("card", self.name, self.signing_key, self.agreement_key, self.node_key)

    def fingerprint(self) -> str:
        """Return the 128 bits that two people compare by other means."""
        return _fingerprint(self.digest())

    def keys(self) -> set[str]:
        """Return the public keys, none of which another site may share."""
        return {self.signing_key, self.agreement_key, self.node_key}

    def node_pem(self) -> bytes:
        """Return the node key as Flower names a node."""
        return self._node().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)

    def node_openssh(self) -> bytes:
        """Return the node key as ``flwr supernode register`` takes it."""
        return self._node().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)

    def _node(self) -> ec.EllipticCurvePublicKey:
        return ec.EllipticCurvePublicKey.from_encoded_point(NODE_CURVE, bytes.fromhex(self.node_key))


class Kit(Strict):
    """What an enrolled site needs: where the coordinator is, and how to recognise it. It holds no secret."""

    format: Literal["brainib-kit-1"] = "brainib-kit-1"
    address: Address
    authority: str
    signing_key: Key
    site: Card

    @field_validator("authority")
    @classmethod
    def _certificates_only(cls, text: str) -> str:
        certificates = x509.load_pem_x509_certificates(text.encode())
        return b"".join(entry.public_bytes(serialization.Encoding.PEM) for entry in certificates).decode()

    def fingerprint(self) -> str:
        """Return the coordinator's fingerprint."""
        return coordinator_fingerprint(self.authority, self.signing_key)


def coordinator_fingerprint(authority: str, signing_key: str) -> str:
    """Return the fingerprint of a coordinator's CA certificates and signing key."""
    return _fingerprint(digest_of("coordinator", authority, signing_key))
