"""FedAvg (McMahan et al. 2017), which is also FedProx's server step."""

from brainib_server.strategies.base import Memory, Strategy, Vector


class FedAvg(Strategy):
    """At a rate of 1, the size-weighted mean of the sites' weights. With a gradient pass, plain descent."""

    def step(self, parameters: Vector, direction: Vector, loss: float, round_: int, memory: Memory) -> bool:
        parameters -= self.rate(round_) * direction
        return False
