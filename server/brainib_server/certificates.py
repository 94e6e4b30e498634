"""The coordinator's TLS certificates: its own CA's, or an institution's."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from cryptography.x509.verification import Criticality, ExtensionPolicy, PolicyBuilder, Store, VerificationError

from brainib_core.documents import read_document
from brainib_core.errors import BrainibError

AUTHORITY_DAYS, SERVER_DAYS = 3_650, 365
_BACKDATED = timedelta(hours=1)  # For a site whose clock is a little behind.
_USAGES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def new_authority() -> bytes:
    """Return the PEM of a new CA's key and certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name("brainib-fed coordinator CA")
    builder = _builder(name, name, key, AUTHORITY_DAYS, "key_cert_sign", "crl_sign")
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return key_pem(key) + certificates_pem([builder.sign(key, hashes.SHA256())])


def new_server(authority: bytes, host: str, days: float = SERVER_DAYS) -> bytes:
    """Return the PEM of a new key and its certificate for ``host``, issued by ``new_authority``'s CA."""
    issuer_key, issuer = serialization.load_pem_private_key(authority, None), x509.load_pem_x509_certificate(authority)
    assert isinstance(issuer_key, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    builder = _builder(_name("brainib-fed coordinator"), issuer.subject, key, days, "digital_signature")
    for extension in (
        x509.SubjectAlternativeName([_subject(host)]),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
    ):
        builder = builder.add_extension(extension, critical=False)
    return key_pem(key) + certificates_pem([builder.sign(issuer_key, hashes.SHA256())])


def read_certificates(path: Path) -> list[x509.Certificate]:
    """Read a user's file of certificates."""
    try:
        return x509.load_pem_x509_certificates(read_document(path, "PEM certificate file").encode())
    except ValueError:
        raise BrainibError(f"{path} holds no PEM certificate (BEGIN CERTIFICATE). Export it as PEM.") from None


def institution_server(certificate: Path, key: Path, authority: list[x509.Certificate], host: str) -> bytes:
    """Return the PEM of an institution's key and chain, if sites that trust ``authority`` would accept it."""
    try:
        private = serialization.load_pem_private_key(read_document(key, "PEM key file").encode(), None)
    except TypeError, ValueError:
        raise BrainibError(f"{key} is no PEM private key, or has a passphrase. Export it without one.") from None
    chain = read_certificates(certificate)
    chain.sort(key=lambda entry: entry.public_key() != private.public_key())  # Bundles come in either order.
    if chain[0].public_key() != private.public_key():
        raise BrainibError(f"{key} is not the key of any certificate in {certificate}. Check both files.")
    # Institutions' own CAs seldom meet the stricter rules for public web sites.
    policy = PolicyBuilder().store(Store(authority))
    policy = policy.extension_policies(
        ca_policy=ExtensionPolicy.permit_all().require_present(x509.BasicConstraints, Criticality.AGNOSTIC, None),
        ee_policy=ExtensionPolicy.permit_all().require_present(x509.SubjectAlternativeName, Criticality.AGNOSTIC, None),
    )
    try:
        policy.build_server_verifier(_subject(host)).verify(chain[0], chain[1:])
    except VerificationError as error:
        raise BrainibError(
            f"Sites would not accept {certificate}. It must be in date, name {host} as a subjectAltName, and lead "
            f"through the intermediates in the same file to the CA. ({error})"
        ) from None
    return key_pem(private) + certificates_pem(chain)


def expiry(pem: bytes) -> datetime:
    """Return when the first of these certificates runs out."""
    return min(entry.not_valid_after_utc for entry in x509.load_pem_x509_certificates(pem))


def key_pem(key: PrivateKeyTypes) -> bytes:
    """Serialise a private key."""
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def certificates_pem(certificates: list[x509.Certificate]) -> bytes:
    """Serialise certificates."""
    return b"".join(entry.public_bytes(serialization.Encoding.PEM) for entry in certificates)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _subject(host: str) -> x509.DNSName | x509.IPAddress:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: float, *usages: str
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _BACKDATED)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.KeyUsage(**{usage: usage in usages for usage in _USAGES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
