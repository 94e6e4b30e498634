"""A run's folder: where things lie, and who may write there."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from brainib_core.errors import BrainibError, listed
from brainib_core.files import safe_file_name, write_atomically


class _Identity(BaseModel):
    version: Literal[1] = 1
    parts: dict[str, str]


class RunFolder:
    """The paths of one run. ``results.json`` is written last, so it marks a finished run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / "results.json"
        self.study = path / "study.toml"
        self.checkpoint = path / "checkpoints" / "latest.safetensors"
        self.sites = path / "sites"
        self._identity = path / "run.json"

    def model(self, held_out: str | None = None) -> Path:
        """Return where the final model lies, or that of the fold without a site."""
        if held_out is None:
            return self.path / "model.safetensors"
        return self.path / "folds" / f"{safe_file_name(held_out)}.safetensors"

    @contextmanager
    def claim(self, parts: dict[str, str], *, overwrite: bool) -> Iterator[None]:
        """Hold the folder for the run that ``parts`` identify, keeping that run's earlier progress.

        Another run's progress is removed only with ``overwrite``, and files that no run wrote never are.
        """
        if self.path.exists() and not self.path.is_dir():
            raise BrainibError(f"{self.path} is a file. Give --out a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise BrainibError(f"Another run is using {self.path}. Wait, or choose another --out.") from None
        with lock:
            if not self._continues(parts, overwrite):
                for output in self._outputs():
                    shutil.rmtree(output) if output.is_dir() else output.unlink()
                write_atomically(self._identity, _Identity(parts=parts).model_dump_json(indent=2))
            yield

    def _outputs(self) -> list[Path]:
        # results.json goes first: a half-cleared folder must not look finished.
        paths = (
            self.results,
            self.checkpoint.parent,
            self.model(),
            self.path / "folds",
            self.study,
            self.sites,
        )
        return [path for path in paths if path.exists()]

    def _continues(self, parts: dict[str, str], overwrite: bool) -> bool:
        try:
            before = _Identity.model_validate_json(self._identity.read_bytes()).parts
        except (FileNotFoundError, ValidationError):
            if foreign := [path.name for path in (*self._outputs(), self._identity) if path.exists()]:
                raise BrainibError(
                    f"{self.path} holds {listed(foreign)}, but no run of this version. Choose another --out folder."
                ) from None
            return False
        if overwrite or not (self.results.exists() or self.checkpoint.exists()):
            return False
        if changed := [name for name in parts if parts[name] != before.get(name)]:
            state = "a finished" if self.results.exists() else "an unfinished"
            raise BrainibError(
                f"{self.path} holds {state} run with different {' and '.join(changed)}. "
                "Choose another --out folder, or add --overwrite to replace that run."
            )
        return True
