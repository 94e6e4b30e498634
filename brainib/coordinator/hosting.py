"""The coordinator's certificates, its enrolled sites, and its SuperLink."""

from pathlib import Path

import tomli_w
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509 import load_pem_x509_certificates

from brainib.coordinator import FOLDER
from brainib.display import Display
from brainib_core.documents import overlay, read_json, validate
from brainib_core.errors import BrainibError
from brainib_core.files import make_private_folder, require_secret, require_vacant, write_atomically
from brainib_core.logs import log_to_terminal
from brainib_core.protocol.identity import Card
from brainib_server import certificates
from brainib_server.folder import CoordinatorFolder, CoordinatorSettings
from brainib_server.supervisor import supervise


def init(
    address: str,
    *,
    listen: str | None = None,
    certificate: str | Path | None = None,
    key: str | Path | None = None,
    ca: str | Path | None = None,
    folder: str | Path = FOLDER,
    quiet: bool = False,
) -> str:
    """Make a coordinator's keys and certificates, and return its fingerprint.

    ``address`` is the ``HOST:PORT`` that sites dial, and ``listen`` the local one if that differs. An institution's
    ``certificate``, ``key`` and ``ca`` (PEM files) take the place of a new CA.
    """
    home = CoordinatorFolder(Path(folder))
    settings = validate(CoordinatorSettings, overlay({}, {"address": address, "listen": listen}))
    if home.settings_file.exists():
        raise BrainibError(f"{home.path} already holds a coordinator. Give another --folder.")
    require_vacant(home.path)
    if certificate and key and ca:
        own, authority = None, certificates.read_certificates(Path(ca))
        server = certificates.institution_server(Path(certificate), Path(key), authority, settings.host)
    elif certificate or key or ca:
        raise BrainibError("An institution's certificate needs all of --certificate, --key and --ca.")
    else:
        own = certificates.new_authority()
        authority, server = load_pem_x509_certificates(own), certificates.new_server(own, settings.host)
    make_private_folder(home.path)
    if own:
        write_atomically(home.authority_key, own, secret=True)
    write_atomically(home.authority, certificates.certificates_pem(authority))
    write_atomically(home.server_key, server, secret=True)
    write_atomically(home.signing_key_file, certificates.key_pem(Ed25519PrivateKey.generate()), secret=True)
    write_atomically(home.settings_file, tomli_w.dumps(settings.model_dump(exclude_none=True, exclude={"monitoring"})))
    Display(quiet).say(
        f"Made the coordinator of {settings.address} in {home.path}. Its certificate is valid until "
        f"{home.certificate_expiry():%Y-%m-%d}, and its fingerprint is {home.fingerprint()}.\n"
        "Next: `brainib coordinator start`, and `brainib coordinator enroll` for each site's card."
    )
    return home.fingerprint()


def enroll(
    card: str | Path, *, out: str | Path | None = None, folder: str | Path = FOLDER, quiet: bool = False
) -> Path:
    """Admit the site whose card this is, and return the path of its kit, by default in the folder's ``kits/``."""
    home, taken = CoordinatorFolder.open(folder), read_json(Card, Path(card), "site's card")
    path = Path(out) if out else home.kit_file(taken.name)
    if out and path.exists():
        raise BrainibError(f"{path} exists. Give --out the name of a new file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, home.enroll(taken).model_dump_json(indent=1))
    Display(quiet).say(
        f"Enrolled {taken.name}. Confirm its fingerprint with it by other means, such as a call:\n"
        f"  {taken.fingerprint()}\nSend it {path}, which holds no secret. Your own fingerprint is:\n"
        f"  {home.fingerprint()}"
    )
    return path


def remove(site: str, *, folder: str | Path = FOLDER, quiet: bool = False) -> None:
    """Shut a site out at once. A study that has it waits, until it goes on without that site."""
    home = CoordinatorFolder.open(folder)
    card = home.card(site)
    home.remove(card)
    Display(quiet).say(f"Removed {card.name}. An unfinished study goes on with `brainib coordinator resume --without`.")


def renew(
    *,
    certificate: str | Path | None = None,
    key: str | Path | None = None,
    ca: str | Path | None = None,
    folder: str | Path = FOLDER,
    quiet: bool = False,
) -> None:
    """Replace the server's certificate. A running coordinator takes it up. Only a new CA needs new kits."""
    home = CoordinatorFolder.open(folder)
    host, before = home.settings().host, home.fingerprint()
    if certificate and key:
        authority = certificates.read_certificates(Path(ca or home.authority))
        server = certificates.institution_server(Path(certificate), Path(key), authority, host)
    elif certificate or key or ca or not home.authority_key.exists():
        raise BrainibError("Give the institution's new --certificate and --key, and --ca if its CA has changed.")
    else:
        own = require_secret(home.authority_key).read_bytes()
        authority, server = load_pem_x509_certificates(own), certificates.new_server(own, host)
    write_atomically(home.authority, certificates.certificates_pem(authority))
    write_atomically(home.server_key, server, secret=True)
    kits = "The CA has changed: enroll each site's card again, and send it the new kit."
    Display(quiet).say(
        f"The certificate for {host} is valid until {home.certificate_expiry():%Y-%m-%d}. "
        f"{'Sites need do nothing.' if home.fingerprint() == before else kits}"
    )


def start(*, folder: str | Path = FOLDER, quiet: bool = False) -> None:
    """Run the SuperLink that sites connect to, restarting it if it dies, until interrupted."""
    with log_to_terminal(quiet=quiet):
        supervise(CoordinatorFolder.open(folder))
