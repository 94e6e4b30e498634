"""A model's state as one flat vector, which is how it travels and how it is optimised."""

import torch
from torch import Tensor

from brainib_core.models.base import Model
from brainib_core.training.replay import Replays


class FlatModel:
    """A model whose tensors are windows on one vector: the parameters, the buffers, then what was fitted before.

    Loading a job's weights, clearing the gradient and an optimiser's step are then one operation each.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        parameters = dict(model.named_parameters())
        fitted = dict(model.fitted.named_buffers("fitted"))
        buffers = {name: buffer for name, buffer in model.named_buffers() if name not in fitted}
        self._tensors: dict[str, Tensor] = {**parameters, **buffers, **fitted}
        self._sizes = [tensor.numel() for tensor in self._tensors.values()]
        self.state = torch.cat([tensor.detach().flatten() for tensor in self._tensors.values()])
        self.parameters = self.state[: sum(self._sizes[: len(parameters)])]
        self.buffers = self.state[len(self.parameters) : sum(self._sizes[: len(parameters) + len(buffers)])]
        self.gradient = torch.zeros_like(self.parameters)
        for tensor, window in zip(self._tensors.values(), self.state.split(self._sizes), strict=True):
            tensor.data = window.view_as(tensor)
        gradients = self.gradient.split(self._sizes[: len(parameters)])
        for parameter, window in zip(parameters.values(), gradients, strict=True):
            parameter.grad = window.view_as(parameter)
        self._decays: dict[int, Tensor] = {}
        self.replays = Replays([self.gradient, self.buffers], enabled=model.replayable)

    def decay(self, subjects: int) -> Tensor:
        """Return each parameter's L2 coefficient, for a job that trains on this many subjects in all."""
        if subjects not in self._decays:
            self._decays[subjects] = torch.cat(
                [
                    torch.full_like(parameter, self.model.decay(name, subjects)).flatten()
                    for name, parameter in self.model.named_parameters()
                ]
            )
        return self._decays[subjects]

    def named(self, state: Tensor) -> dict[str, Tensor]:
        """Split a flat state into the model's ``state_dict``."""
        windows = zip(self._tensors.items(), state.split(self._sizes), strict=True)
        return {name: window.view_as(tensor).clone() for (name, tensor), window in windows}
