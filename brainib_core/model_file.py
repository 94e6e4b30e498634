"""A trained model on disk: safetensors, with the study that made it in the metadata."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from brainib_core.errors import BrainibError
from brainib_core.model_header import Header, read_header
from brainib_core.models.base import Model
from brainib_core.models.registry import build_model, state_size
from brainib_core.protocol.study import Study
from brainib_core.tensor_files import write_arrays

_MAX_VIEWS = 256


def save_model(path: Path, tensors: dict[str, Tensor], header: Header) -> None:
    """Write a model. The same model gives the same bytes."""
    write_arrays(path, header, {name: tensor.numpy() for name, tensor in tensors.items()})


def load_model(path: str | Path) -> tuple[Model, Study]:
    """Read a run's ``model.safetensors``, or one of its folds, with the study that trained it."""
    study = read_header(path).study
    problem = f"The weights in {path} do not fit its study. Ask for the file again."
    # A header can claim a model of any size.
    size = Path(path).stat().st_size
    if len(study.views) > _MAX_VIEWS or state_size(study.model, study.regions, study.extras) > size:
        raise BrainibError(problem)
    model = build_model(study.model, study.regions, study.extras)
    try:
        model.load_state_dict(load_file(path))
    except RuntimeError as error:
        raise BrainibError(problem) from error
    return model, study
