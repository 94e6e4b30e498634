"""A run's folder: where things lie, and who may write there."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from brainib_core.errors import BrainibError, listed
from brainib_core.files import exclusive, make_private_folder, safe_file_name, write_atomically

CACHE = ".cache"
"""What a simulation's sites have read. It lies among their stores, and outlasts them."""


class _Identity(BaseModel):
    version: Literal[1] = 1
    parts: dict[str, str]


class RunFolder:
    """The paths of one run. ``results.json`` follows all else that the sites give, so it marks a finished run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / "results.json"
        self.study = path / "study.toml"
        self.checkpoint = path / "checkpoints" / "latest.safetensors"
        self.explanations = path / "explanations" / "sums.safetensors"
        self.ledger = path / "released.json"
        self.census = path / "census.json"
        self.references = path / "references.json"
        self.setting = path / "setting.json"
        self.report = path / "report.html"
        self.figures = path / "report-figures"
        self.tables = path / "report-tables"
        self.sites = path / "sites"
        self.proposal = path / "proposal.json"
        self.synthetic = path / "cohort" / "SYNTHETIC.txt"
        self.lock = path / ".lock"
        self._identity = path / "run.json"
        self._replaced = path / "replaced"

    def checkpoint_of(self, stage: str) -> Path:
        """Return where a stage's checkpoint lies."""
        return self.checkpoint if stage == "model" else self.checkpoint.with_stem(stage)

    def has_checkpoint(self) -> bool:
        """Say whether any round has been completed."""
        return self.checkpoint.exists() or self.checkpoint_of("selection").exists()

    def model(self, held_out: str | None = None) -> Path:
        """Return where the final model lies, or that of the fold without a site."""
        if held_out is None:
            return self.path / "model.safetensors"
        return self.path / "folds" / f"{safe_file_name(held_out)}.safetensors"

    @contextmanager
    def claim(
        self, parts: dict[str, str], inputs: Sequence[Path], *, overwrite: bool, proposal: str | None = None
    ) -> Iterator[None]:
        """Hold the folder for the run that ``parts`` identify, keeping that run's earlier progress.

        Another run is displaced only with ``overwrite``. It then waits in ``replaced/`` until this one has
        finished, so a mistake in the new command loses nothing.
        """
        if self.path.exists() and not self.path.is_dir():
            raise BrainibError(f"{self.path} is a file. Give --out a folder.")
        for path, output in itertools.product(inputs, [*self._outputs(), self._replaced]):
            if path.resolve().is_relative_to(output.resolve()):
                raise BrainibError(f"The input {path} lies where the run writes. Choose another --out folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        with exclusive(self.lock, f"Another run is using {self.path}. Wait, or choose another --out."):
            if not self._continues(parts, overwrite):
                self._clear()
                write_atomically(self._identity, _Identity(parts=parts).model_dump_json(indent=2))
                if proposal:
                    write_atomically(self.proposal, proposal)
            yield
            if self.results.exists():
                for aside in self._replaced.glob("run-*"):
                    shutil.rmtree(aside)
                with suppress(OSError):
                    self._replaced.rmdir()

    def _outputs(self) -> list[Path]:
        # results.json goes first: a half-cleared folder must not look finished.
        models = (self.checkpoint.parent, self.model(), self.path / "folds")
        findings = (self.report, self.figures, self.tables, self.explanations.parent, self.ledger, self.setting)
        paths = (self.results, *findings, self.census, self.references, *models, self.study, self.proposal, self.sites)
        return [path for path in paths if path.exists()]

    def _has_progress(self) -> bool:
        return self.has_checkpoint() or self.results.exists() or self.model().exists()

    def _clear(self) -> None:
        if self._has_progress():
            self._replaced.mkdir(exist_ok=True)
            aside = Path(tempfile.mkdtemp(prefix="run-", dir=self._replaced))
            shutil.copy(self._identity, aside)
            for output in self._outputs():
                output.rename(aside / output.name)
            if (cache := aside / self.sites.name / CACHE).exists():
                make_private_folder(self.sites)
                cache.rename(self.sites / CACHE)
        # What a run that failed before round 1 left.
        for output in (*self._outputs(), *self.sites.glob("[!.]*")):
            if output != self.sites:
                shutil.rmtree(output) if output.is_dir() else output.unlink()

    def _continues(self, parts: dict[str, str], overwrite: bool) -> bool:
        try:
            before = _Identity.model_validate_json(self._identity.read_bytes()).parts
        except FileNotFoundError, ValidationError:
            if foreign := [path.name for path in (*self._outputs(), self._identity, self._replaced) if path.exists()]:
                raise BrainibError(
                    f"{self.path} holds {listed(foreign)}, but no run of this version. Choose another --out folder."
                ) from None
            return False
        changed = [name for name in parts if parts[name] != before.get(name)]
        if changed and self._has_progress() and not overwrite:
            state = "a finished" if self.results.exists() else "an unfinished"
            raise BrainibError(
                f"{self.path} holds {state} run with different {' and '.join(changed)}. "
                "Choose another --out folder, or add --overwrite to replace that run."
            )
        # An interrupted run goes on even under overwrite, since the same command must resume it.
        return self._has_progress() and not changed and not (overwrite and self.results.exists())
