"""From settings to a model."""

from collections.abc import Sequence
from importlib.metadata import entry_points

import torch

from brainib_core.errors import BrainibError
from brainib_core.models.base import Model
from brainib_core.models.brainib import BrainIB
from brainib_core.models.graph_model import GraphModel
from brainib_core.models.linear import Linear
from brainib_core.models.mgin import MGIN, PaperMGIN
from brainib_core.models.network import Network
from brainib_core.models.paper import PaperBrainIB
from brainib_core.models.settings import (
    ENTRY_POINTS,
    NO_EXTRAS,
    BrainIBSettings,
    Extras,
    LinearSettings,
    MGINPaperSettings,
    MGINSettings,
    MLPSettings,
    ModelSettings,
    NetworkSettings,
    OwnSettings,
    PaperSettings,
)
from brainib_core.training.flat import FlatModel


def build_model(settings: ModelSettings, regions: Sequence[int], extras: Extras = NO_EXTRAS) -> Model:
    """Build the model for views with these numbers of regions."""
    model = _bare_model(settings, regions)
    model.extend(extras)
    return model


def _bare_model(settings: ModelSettings, regions: Sequence[int]) -> Model:
    match settings:
        case BrainIBSettings():
            return BrainIB(settings, regions)
        case PaperSettings():
            return PaperBrainIB(settings, regions)
        case LinearSettings():
            return Linear(settings, regions)
        case MGINSettings():
            return MGIN(settings, regions)
        case MGINPaperSettings():
            return PaperMGIN(settings, regions)
        case NetworkSettings() | MLPSettings():
            return Network(settings, regions)
        case OwnSettings():
            return _own_model(settings, regions)


def _own_model(settings: OwnSettings, regions: Sequence[int]) -> Model:
    """A study gives a name, never a module: only what this machine's administrator has installed can be loaded."""
    if not (found := entry_points(group=ENTRY_POINTS, name=settings.name)):
        raise BrainibError(f"The model {settings.name} is not installed here. Install the package that provides it.")
    try:
        model = found[settings.name].load()(regions, **settings.options)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise BrainibError(f"The model {settings.name} cannot be built: {error}. Check model.options.") from error
    if not isinstance(model, GraphModel):
        raise BrainibError(f"The model {settings.name} must be a subclass of brainib.GraphModel.")
    return model


def initial_state(
    settings: ModelSettings, regions: Sequence[int], seed: int, extras: Extras = NO_EXTRAS
) -> torch.Tensor:
    """Return the flat state of a model with random weights."""
    model = build_model(settings, regions, extras)
    model.initialize(torch.Generator().manual_seed(seed))
    return FlatModel(model).state


def state_size(settings: ModelSettings, regions: Sequence[int], extras: Extras = NO_EXTRAS) -> int:
    """Return the number of values in the model's parameters and buffers, without allocating them."""
    with torch.device("meta"):
        model = build_model(settings, regions, extras)
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
