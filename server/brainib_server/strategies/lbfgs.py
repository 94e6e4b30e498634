"""L-BFGS for the linear model, turned inside out: each round is one evaluation of the objective."""

import numpy as np
from numpy.typing import NDArray

from brainib_server.strategies.base import Memory, Strategy, Vector

HISTORY = 20
TOLERANCE = 2e-5
"""A job has converged when its gradient's norm is below this."""

_ARMIJO = 1e-4


class LBFGS(Strategy):
    """The two-loop recursion with backtracking (Nocedal and Wright 2006, algorithms 7.4 and 3.1).

    scipy's solvers own their loop, so they can neither share rounds between jobs nor be checkpointed.
    """

    def step(self, parameters: Vector, direction: Vector, loss: float, round_: int, memory: Memory) -> bool:
        if np.linalg.norm(direction) < TOLERANCE:
            return True
        self._advance(parameters, direction, loss, memory)
        if round_ == self.training.rounds:  # Out of rounds: end on the best point, not on an untried one.
            parameters[:] = memory["point"]
        return False

    def _advance(self, parameters: Vector, direction: Vector, loss: float, memory: Memory) -> None:
        if memory:
            moved = parameters - memory["point"]
            slope_before, slope_after = float(memory["gradient"] @ moved), float(direction @ moved)
            # The objective is convex, so a slope that is still downhill proves a decrease that the loss
            # itself, this close to its minimum, may be too coarse to show.
            if slope_after > 0 and loss > memory["loss"][0] + _ARMIJO * slope_before:
                flat_at = min(0.7, max(0.1, slope_before / (slope_before - slope_after)))
                parameters[:] = memory["point"] + flat_at * moved
                return
            if slope_after > slope_before:
                for name, latest in (("moves", moved), ("changes", direction - memory["gradient"])):
                    memory[name] = np.vstack([memory[name][1 - HISTORY :], latest])
        else:
            memory["moves"] = memory["changes"] = np.empty((0, len(parameters)), np.float32)
        memory.update(point=parameters.copy(), gradient=direction.copy(), loss=np.array([loss]))
        parameters -= _newton_step(direction, memory)


def _newton_step(gradient: Vector, memory: Memory) -> NDArray[np.float64]:
    step = gradient.astype(np.float64)
    pairs = list(zip(memory["moves"].astype(np.float64), memory["changes"].astype(np.float64), strict=True))
    if not pairs:
        return step * min(0.1, 1 / float(np.linalg.norm(step)))
    weights = []
    for move, change in reversed(pairs):
        weights.append(move @ step / (move @ change))
        step -= weights[-1] * change
    move, change = pairs[-1]
    # The intercept, which comes last, has far less curvature than the correlated edges; without this
    # allowance the solver needs half as many rounds again.
    scale = np.ones_like(step)
    scale[-1] = max(1.0, len(step) / 64)
    step *= scale * (move @ change / (change @ (scale * change)))
    for (move, change), weight in zip(pairs, reversed(weights), strict=True):
        step += (weight - change @ step / (move @ change)) * move
    return step
