"""What training needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from brainib_core.models.fitted import Fitted
from brainib_core.models.settings import NO_EXTRAS, Extras

View = tuple[Tensor, ...]
"""One view of some subjects as a model wants it. Subjects run along each tensor's first axis."""


class Output(NamedTuple):
    """The score [B], and I(Z, Z_sub) in bits (zero outside training). Above 0, a score calls a subject positive.

    ``parts`` [parts, B] are its terms before calibration, if it has several or has been calibrated.
    """

    logits: Tensor
    information: Tensor
    parts: Tensor | None = None


class Model(nn.Module, ABC):
    """A binary classifier of subjects who each have one or more views.

    A model draws random numbers only from the ``noise`` that it is given. Without ``noise`` it predicts:
    deterministically, and for each subject independently of the others in the batch.
    """

    beta = 0.0
    """The weight of the information term."""
    stacks = False
    """Whether ``torch.vmap`` can run several jobs' weights through it at once. It then has no buffers of its own."""
    replayable = False
    """Whether a CUDA graph can stand for it: no value of a tensor steers its Python, which changes nothing itself."""

    def __init__(self) -> None:
        super().__init__()
        self.fitted = Fitted(NO_EXTRAS)

    def extend(self, extras: Extras) -> None:
        """Make room for what the coordinator fits. Every prediction is then calibrated, whatever the model."""
        self.fitted = Fitted(extras)
        if self.fitted.calibrates:
            self.register_forward_hook(_calibrated)

    @abstractmethod
    def graph(self, connectivity: NDArray[np.float32], regions: int, density: float) -> View:
        """Build what depends on each subject's own Fisher z [subjects, edges] alone, and so serves every job."""

    @abstractmethod
    def view(self, index: int, features: Tensor, graph: View) -> View:
        """Complete a view from its graph and a job's edge features [B, edges], which are NaN where missing."""

    def prepare(
        self, features: NDArray[np.float32], connectivity: NDArray[np.float32], regions: int, density: float
    ) -> View:
        """Build the first view in one step."""
        observed = torch.from_numpy(np.where(np.isnan(connectivity), connectivity, features))
        return self.view(0, observed, self.graph(connectivity, regions, density))

    @abstractmethod
    def forward(self, views: Sequence[View], noise: torch.Generator | None = None) -> Output:
        """Score a batch."""

    @abstractmethod
    def keeping(self, view: View, keep: Tensor) -> View:
        """Scale each edge by ``keep`` [B or 1, edges], differentiably. At 0 it is as though it were missing."""

    def without_graph(self, views: Sequence[View]) -> Tensor:
        """Return the score with the graph branch removed. A model that is all or none of one gives its own."""
        logits: Tensor = self(views).logits
        return logits

    @abstractmethod
    def decay(self, parameter: str, subjects: int) -> float:
        """Return lambda in the penalty lambda / 2 * |parameter|^2, for a job with this many subjects."""

    def initialize(self, noise: torch.Generator) -> None:
        """Draw the linear layers' weights from PyTorch's usual distribution, but from ``noise``."""
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                bound = layer.in_features**-0.5
                for parameter in layer.parameters():
                    nn.init.uniform_(parameter, -bound, bound, generator=noise)

    def losses(self, output: Output, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return equation 20 summed over a batch, and for the record its cross-entropy and information term.

        Parts that the inner folds will weigh are each fitted to the labels, so that one which memorises takes nothing
        from the others. The recorded cross-entropy is then their mean.
        """
        scores = output.parts if self.fitted.calibrates and output.parts is not None else output.logits[None]
        error = functional.binary_cross_entropy_with_logits(scores, labels.expand_as(scores), reduction="sum")
        information = output.information * len(labels)
        terms = torch.stack([error.detach().double() / len(scores), information.detach().double()])
        return error + self.beta * information, terms

    def add_gradient(self, views: Sequence[View], labels: Tensor, noise: torch.Generator, *, bf16: bool) -> Tensor:
        """Add the gradient of a batch's ``losses`` to ``.grad``, and return the recorded terms."""
        with autocast(labels, bf16=bf16):
            output = self(views, noise)
        loss, terms = self.losses(output, labels)
        torch.autograd.backward(loss)
        return terms


def autocast(values: Tensor, *, bf16: bool) -> torch.autocast:
    """Return the context of a forward pass in training, on the device of ``values``."""
    # Threads share autocast's cache of cast weights and clear it under each other, which changes the rounding.
    return torch.autocast(values.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)


def _calibrated(model: Model, given: object, output: Output) -> Output:
    parts = output.logits[None] if output.parts is None else output.parts
    return Output(model.fitted.score(parts), output.information, parts)


class MaskedModel(Model):
    """A model that selects edges by itself. The others are explained by GNNExplainer."""

    @abstractmethod
    def masks(self, views: Sequence[View]) -> list[Tensor]:
        """Return how much of each edge the model lets through, from 0 to 1: [B, edges] for each view."""


def dropout(values: Tensor, rate: float, noise: torch.Generator | None) -> Tensor:
    """Inverted dropout that draws from ``noise``; PyTorch's own shares one stream between threads."""
    if noise is None or rate == 0:
        return values
    kept = torch.rand(values.shape, generator=noise, device=values.device) >= rate
    return values * (kept / (1 - rate))


def working_precision(values: Tensor) -> Tensor:
    """Cast to the type that autocast is using, once, rather than in every product that takes ``values``."""
    device = values.device.type
    return values.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else values
