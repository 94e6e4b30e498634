"""What every strategy provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from brainib_core.protocol.training import Training

Vector = NDArray[np.float32]
Memory = dict[str, NDArray[Any]]
"""All that a strategy knows about one job. It is checkpointed, and never shared between jobs."""


class Strategy(ABC):
    """A server optimiser. ``sizes`` gives the length of each of the model's parameter tensors."""

    def __init__(self, training: Training, sizes: Sequence[int]) -> None:
        self.training = training
        self.sizes = sizes

    @abstractmethod
    def step(self, parameters: Vector, direction: Vector, loss: float, round_: int, memory: Memory) -> bool:
        """Move ``parameters`` against the sites' mean ``direction``, in place; say if the job converged."""

    def rate(self, round_: int) -> float:
        """Return the server's learning rate in this round, counted from 1."""
        progress = (round_ - 1) / self.training.rounds if self.training.schedule == "cosine" else 0.0
        return self.training.server_learning_rate * (1 + math.cos(math.pi * progress)) / 2
