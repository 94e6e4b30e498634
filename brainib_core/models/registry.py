"""From settings to a model."""

from collections.abc import Sequence

from brainib_core.models.base import Model
from brainib_core.models.brainib import BrainIB
from brainib_core.models.linear import Linear
from brainib_core.models.paper import PaperBrainIB
from brainib_core.models.settings import BrainIBSettings, LinearSettings, ModelSettings, PaperSettings


def build_model(settings: ModelSettings, regions: Sequence[int]) -> Model:
    """Build the model for views with these numbers of regions."""
    match settings:
        case BrainIBSettings():
            return BrainIB(settings, regions)
        case PaperSettings():
            return PaperBrainIB(settings, regions)
        case LinearSettings():
            return Linear(settings, regions)
