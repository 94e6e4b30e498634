"""FedAdam (Reddi et al. 2021): Adam at the coordinator."""

import numpy as np

from brainib_server.strategies.base import Memory, Strategy, Vector

BETAS = (0.9, 0.99)
EPSILON = 1e-8


class FedAdam(Strategy):
    """Adam, with bias correction, on the sites' mean direction.

    With ``adaptivity = "tensor"`` the weights of one tensor share a second moment. Plain Adam moves every
    edge equally fast, noise as much as signal; sharing lets the edges with the largest gradients lead.
    """

    def step(self, parameters: Vector, direction: Vector, loss: float, round_: int, memory: Memory) -> bool:
        squares = np.square(direction)
        if self.training.adaptivity == "tensor":
            means = np.add.reduceat(squares, np.cumsum([0, *self.sizes[:-1]])) / np.array(self.sizes, np.float32)
            squares = means.repeat(self.sizes)
        corrected = []
        for name, beta, latest in zip(("first", "second"), BETAS, (direction, squares), strict=True):
            memory[name] = beta * memory.get(name, 0.0) + (1 - beta) * latest
            corrected.append(memory[name] / (1 - beta**round_))
        parameters -= self.rate(round_) * corrected[0] / (np.sqrt(corrected[1]) + EPSILON)
        return False
