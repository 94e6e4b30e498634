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


class Header(BaseModel):
    """``region_digest`` is that of the names in the training sites' files, or zeros where those had none."""

    version: Literal[1] = 1
    held_out: str | None
    study: Study
    region_digest: tuple[int, ...] = (0, 0)


def save_model(path: Path, tensors: dict[str, Tensor], header: Header) -> None:
    """Write a model. The same model gives the same bytes."""
    write_atomically(path, save(tensors, {"brainib": header.model_dump_json()}))


def load_model(path: str | Path) -> tuple[Model, Study]:
    """Read a run's ``model.safetensors``, or one of its folds, with the study that trained it."""
    model, header = read_model(path)
    return model, header.study


def read_model(path: str | Path) -> tuple[Model, Header]:
    """Read a model with all that its file says about it."""
    try:
        with safe_open(path, "pt") as file:
            header = Header.model_validate_json((file.metadata() or {}).get("brainib", ""))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        model = build_model(header.study.model, header.study.regions)
        model.load_state_dict(tensors)
    except (OSError, RuntimeError, SafetensorError, ValidationError) as error:
        raise BrainibError(
            f"{path} is not a model that this version can read. Give a run's model.safetensors, and "
            "upgrade brainib-fed if a newer version wrote it."
        ) from error
    return model, header
