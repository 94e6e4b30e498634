"""A trained model on disk: safetensors, with the study that made it in the metadata."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from brainib_core.errors import BrainibError
from brainib_core.files import write_atomically
from brainib_core.models.base import Model
from brainib_core.models.registry import build_model
from brainib_core.protocol.study import Study


class _Header(BaseModel):
    version: Literal[1] = 1
    held_out: str | None
    study: Study


def save_model(path: Path, tensors: dict[str, Tensor], study: Study, held_out: str | None) -> None:
    """Write a model. The same model gives the same bytes."""
    header = _Header(held_out=held_out, study=study)
    write_atomically(path, save(tensors, {"brainib": header.model_dump_json()}))


def load_model(path: str | Path) -> tuple[Model, Study]:
    """Read a run's ``model.safetensors``, or one of its folds, with the study that trained it."""
    try:
        with safe_open(path, "pt") as file:
            study = _Header.model_validate_json((file.metadata() or {}).get("brainib", "")).study
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, ValidationError) as error:
        raise BrainibError(
            f"{path} is not a model that this version can read. Give a run's model.safetensors, and "
            "upgrade brainib-fed if a newer version wrote it."
        ) from error
    model = build_model(study.model, study.regions)
    model.load_state_dict(tensors)
    return model, study
