"""The coordinator's folder: its settings, its keys, and the cards of the enrolled sites."""

import hashlib
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from brainib_core.addresses import Address, join_address, split_address
from brainib_core.documents import read_stored, read_toml, validate
from brainib_core.errors import BrainibError, listed
from brainib_core.files import is_present, require_secret, safe_file_name, write_atomically
from brainib_core.monitoring import Monitoring
from brainib_core.protocol.identity import Card, Kit, coordinator_fingerprint
from brainib_core.protocol.proposal import Proposal
from brainib_core.protocol.strict import Strict
from brainib_server.certificates import expiry

METRICS_PORT, HEALTH_PORT = 9470, 9471


class CoordinatorSettings(Strict):
    """``coordinator.toml``. Sites dial ``address``; ``listen`` differs from it behind a port forward."""

    version: Literal[1] = 1
    address: Address
    listen: Address | None = None
    monitoring: Monitoring = Monitoring()

    @property
    def host(self) -> str:
        """The name on the certificate."""
        return split_address(self.address)[0]

    def listen_address(self) -> str:
        """Return where to listen: unless stated, on every interface, or on loopback if sites dial that."""
        host, port = split_address(self.address)
        local = {"localhost": "127.0.0.1", "127.0.0.1": "127.0.0.1", "::1": "::1"}
        return self.listen or join_address(local.get(host, "::" if ":" in host else "0.0.0.0"), port)


class CoordinatorFolder:
    """The paths of a coordinator. A site is enrolled for exactly as long as its card lies in ``cards/``."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_file = path / "coordinator.toml"
        self.authority = path / "ca.crt"
        self.authority_key = path / "ca-key.pem"
        self.server_key = path / "server-key.pem"
        self.signing_key_file = path / "signing-key.pem"
        self.database = path / "superlink.db"
        self.progress = path / "progress.json"
        self.link_lock = path / ".link.lock"
        self.study_lock = path / ".study.lock"
        self._cards = path / "cards"
        self._seen = path / "seen"
        self._begun = path / "begun"

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Return a folder that ``coordinator init`` has made."""
        folder = cls(Path(path))
        if not is_present(folder.settings_file):
            raise BrainibError(f"{path} holds no coordinator. Give --folder, or run `brainib coordinator init`.")
        return folder

    def settings(self) -> CoordinatorSettings:
        """Read ``coordinator.toml``."""
        given = read_toml(self.settings_file, "coordinator file")
        return validate(CoordinatorSettings, given, f"The settings in {self.settings_file}")

    def signing_key(self) -> Ed25519PrivateKey:
        """Read the key that signs requests."""
        key = serialization.load_pem_private_key(require_secret(self.signing_key_file).read_bytes(), None)
        assert isinstance(key, Ed25519PrivateKey)
        return key

    def certificate_expiry(self) -> datetime:
        """Return when sites will stop accepting the server's certificate."""
        return expiry(self.server_key.read_bytes())

    def fingerprint(self) -> str:
        """Return what a site sees when it takes a kit."""
        return coordinator_fingerprint(self.authority.read_text(encoding="ascii"), self._public_key())

    def cards(self) -> dict[str, Card]:
        """Return the enrolled sites' cards by name, sorted."""
        cards = (read_stored(Card, path) for path in self._cards.glob("[0-9a-f]*.json"))
        return {card.name: card for card in sorted(cards, key=lambda card: card.name)}

    def card(self, name: str) -> Card:
        """Return a site's card, whatever the letter case of ``name``."""
        cards = self.cards()
        for card in cards.values():
            if card.name.casefold() == name.strip().casefold():
                return card
        raise BrainibError(f"No site called {name} is enrolled. The enrolled sites are: {listed(cards) or 'none'}.")

    def card_file(self, node_pem: bytes) -> Path:
        """Return where the card with this node key lies if it is enrolled."""
        return self._cards / f"{hashlib.sha256(node_pem).hexdigest()[:32]}.json"

    def kit_file(self, site: str) -> Path:
        """Return where a site's kit is written, unless the user says otherwise."""
        return self.path / "kits" / f"{safe_file_name(site)}.json"

    def seen_file(self, node_pem: bytes) -> Path:
        """Return the file whose time is a site's last contact. It is empty once the site has signed off."""
        return self._seen / self.card_file(node_pem).stem

    def note_contact(self, node_pem: bytes, *, connected: bool = True) -> None:
        """Record for the status that a site is in contact, or has signed off."""
        self.seen_file(node_pem).write_bytes(b"connected" * connected)

    def enroll(self, card: Card) -> Kit:
        """Admit a site, and return its kit. Enrolling the same card again changes nothing."""
        for other in self.cards().values():
            if other != card and (other.name.casefold() == card.name.casefold() or other.keys() & card.keys()):
                raise BrainibError(
                    f"The site {other.name} is already enrolled with the same name or key, and another card. "
                    "To replace it, run `brainib coordinator remove` first."
                )
        for folder in (self._cards, self._seen):
            folder.mkdir(exist_ok=True)
        write_atomically(self.card_file(card.node_pem()), card.model_dump_json(indent=1))
        authority = self.authority.read_text(encoding="ascii")
        return Kit(address=self.settings().address, authority=authority, signing_key=self._public_key(), site=card)

    def remove(self, card: Card) -> None:
        """Shut a site out from its next request on."""
        self.card_file(card.node_pem()).unlink()
        self.seen_file(card.node_pem()).unlink(missing_ok=True)

    def begun(self) -> list[Proposal]:
        """Return the runs that have begun to train."""
        return [read_stored(Proposal, path) for path in self._begun.glob("[0-9a-f]*.json")]

    def note_begun(self, proposal: Proposal) -> None:
        """Record a run before its first sum, so that no later one repeats its rounds with other sites."""
        self._begun.mkdir(exist_ok=True)
        write_atomically(self._begun / f"{proposal.run}.json", proposal.text())

    def _public_key(self) -> str:
        return self.signing_key().public_key().public_bytes_raw().hex()
