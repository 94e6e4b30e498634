"""From settings to a model."""

from collections.abc import Sequence

import torch

from brainib_core.models.base import Model
from brainib_core.models.brainib import BrainIB
from brainib_core.models.linear import Linear
from brainib_core.models.paper import PaperBrainIB
from brainib_core.models.settings import BrainIBSettings, LinearSettings, ModelSettings, PaperSettings
from brainib_core.training.flat import FlatModel


def build_model(settings: ModelSettings, regions: Sequence[int]) -> Model:
    """Build the model for views with these numbers of regions."""
    match settings:
        case BrainIBSettings():
            return BrainIB(settings, regions)
        case PaperSettings():
            return PaperBrainIB(settings, regions)
        case LinearSettings():
            return Linear(settings, regions)


def initial_state(settings: ModelSettings, regions: Sequence[int], seed: int) -> torch.Tensor:
    """Return the flat state of a model with random weights."""
    model = build_model(settings, regions)
    model.initialize(torch.Generator().manual_seed(seed))
    return FlatModel(model).state


def state_size(settings: ModelSettings, regions: Sequence[int]) -> int:
    """Return the number of values in the model's parameters and buffers, without allocating them."""
    with torch.device("meta"):
        model = build_model(settings, regions)
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
