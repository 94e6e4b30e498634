"""A hospital's folder: its site file, keys, kit, store, approvals and audit log."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from filelock import FileLock
from pydantic import BaseModel, Field, model_validator

from brainib_client.audit import AuditLog
from brainib_client.identifiers import subject_key
from brainib_client.keys import SiteKeys
from brainib_client.store import MANIFEST, Store, Subject
from brainib_core.documents import read_stored, read_toml, validate
from brainib_core.errors import BrainibError
from brainib_core.files import exclusive, is_present, require_secret, sync_folder, write_atomically
from brainib_core.monitoring import Monitoring
from brainib_core.protocol.denoising import Denoising
from brainib_core.protocol.identity import Kit
from brainib_core.protocol.proposal import MIN_SITES
from brainib_core.protocol.strict import Strict
from brainib_core.protocol.study import Graphs


class Policy(Strict):
    """What the hospital demands of any study.

    With ``epsilon`` every study must be differentially private, and it and ``delta`` bound all of them together.
    """

    min_group: int = Field(default=5, ge=2)
    min_sites: int = Field(default=MIN_SITES, ge=2)
    epsilon: float | None = Field(default=None, gt=0)
    delta: float = Field(default=1e-4, gt=0, lt=1)
    shared_noise: bool = False
    public_data: bool = False

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        if self.epsilon is None and self.model_fields_set & {"delta", "shared_noise"}:
            raise ValueError("delta and shared_noise demand nothing without epsilon: set it too")
        return self


class Network(Strict):
    """Without a ``proxy``, the variables HTTPS_PROXY and NO_PROXY apply."""

    proxy: str | None = Field(default=None, pattern=r"^https?://\S+$")


class SiteSettings(Strict):
    """``site.toml``. The commands that read the hospital's files check ``data``."""

    version: Literal[1] = 1
    data: dict[str, Any] = {}
    denoising: Denoising = Denoising()
    graphs: Graphs = Graphs()
    policy: Policy = Policy()
    network: Network = Network()
    monitoring: Monitoring = Monitoring()


class _Forgotten(BaseModel):
    version: Literal[1] = 1
    pseudonyms: set[str] = set()


class SiteFolder:
    """The paths of a site. ``lock`` is held while the store is swapped or read, and while an approval changes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_file = path / "site.toml"
        self.keys_file = path / "keys.json"
        self.card_file = path / "card.json"
        self.kit_file = path / "kit.json"
        self.store_path = path / "store"
        self.cache_path = path / "cache"
        self.studies = path / "studies"
        self.references = path / "references"
        self.offers = path / "offers"
        self.error_log = path / "errors.log"
        self.agent_lock = path / ".agent.lock"
        self.lock = FileLock(path / ".lock")
        self._forgotten = path / "forgotten.json"
        self._next_store, self._last_store = path / ".store-next", path / ".store-last"

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Return a folder that ``site init`` has made."""
        folder = cls(Path(path))
        if not is_present(folder.keys_file):
            raise BrainibError(f"{path} holds no site. Give --folder, or run `brainib site init`.")
        return folder

    @cached_property
    def keys(self) -> SiteKeys:
        """The site's name and private keys."""
        return read_stored(SiteKeys, require_secret(self.keys_file))

    @cached_property
    def audit(self) -> AuditLog:
        """The audit log."""
        return AuditLog(self.path / "audit.jsonl", self.keys)

    def settings(self) -> SiteSettings:
        """Read ``site.toml``."""
        return validate(
            SiteSettings, read_toml(self.settings_file, "site file"), f"The settings in {self.settings_file}"
        )

    def kit(self) -> Kit:
        """Read the kit that the site has taken."""
        if not self.kit_file.exists():
            raise BrainibError(
                f"This site has no kit. Send {self.card_file} to the coordinator, and give the kit that comes back "
                "to `brainib site join`."
            )
        return read_stored(Kit, self.kit_file)

    def has_store(self) -> bool:
        """Say whether the site has been prepared."""
        with self.lock:
            self._finish_swap()
            return self.store_path.exists()

    def store(self) -> Store:
        """Open the store. Hold ``lock`` for as long as its arrays are being read."""
        if not self.has_store():
            raise BrainibError("This site has no store yet. Run `brainib site prepare`.")
        return Store(self.store_path)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Be the one command that changes the store."""
        with exclusive(self.path / ".edit.lock", "Another command is changing this site's store. Wait for it."):
            yield

    @contextmanager
    def new_store(self) -> Iterator[Path]:
        """Yield a path at which to write a store, which then replaces the present one."""
        self.discard_unfinished_store()
        try:
            yield self._next_store
        except BaseException:
            shutil.rmtree(self._next_store, ignore_errors=True)
            raise
        with self.lock:
            if self.store_path.exists():
                self.store_path.rename(self._last_store)
            self._next_store.rename(self.store_path)
            self._finish_swap()
            sync_folder(self.path)

    def discard_unfinished_store(self) -> None:
        """Delete what a killed command had written. Call it while ``editing``."""
        self.has_store()
        shutil.rmtree(self._next_store, ignore_errors=True)

    def pseudonym(self, subject_id: str) -> str:
        """Return the token for a subject, however their ID is spelt."""
        return self.keys.pseudonym("subject", *subject_key(subject_id))

    def scan_pseudonyms(self, subject: Subject) -> list[str]:
        """Return a token for each of a subject's scans."""
        return [self.keys.pseudonym("scan", scan.digest) for scan in subject.scans]

    def pseudonyms(self, subject: Subject) -> set[str]:
        """Return every token by which a stored subject is known."""
        return {self.pseudonym(subject.id), *self.scan_pseudonyms(subject)}

    def forgotten(self) -> set[str]:
        """Return the pseudonyms of the subjects and scans that must never be read again."""
        return read_stored(_Forgotten, self._forgotten).pseudonyms if is_present(self._forgotten) else set()

    def add_forgotten(self, pseudonyms: set[str]) -> None:
        """Bar a subject for good."""
        write_atomically(self._forgotten, _Forgotten(pseudonyms=self.forgotten() | pseudonyms).model_dump_json())

    def stamp(self, *others: Path) -> list[tuple[int, int] | None]:
        """Return a value that changes when the settings, the store or one of ``others`` does."""

        def identity(path: Path) -> tuple[int, int] | None:
            try:
                status = path.stat()
            except FileNotFoundError:
                return None
            return status.st_ino, status.st_mtime_ns

        return [identity(path) for path in (self.settings_file, self.store_path / MANIFEST, self._forgotten, *others)]

    def _finish_swap(self) -> None:
        if self._last_store.exists():
            if not self.store_path.exists():  # Killed between the two renames.
                self._next_store.rename(self.store_path)
            shutil.rmtree(self._last_store)
