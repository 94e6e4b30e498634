"""A Flower ``Grid`` whose sites live in Flower's ``ClientAppActor``s.

Flower's own pool gives a message to any idle actor, so each would come to load every site. Here a site has one actor.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import ray
from flwr.app import Message
from flwr.simulation.ray_transport.ray_actor import ClientAppActor, pool_size_from_resources

from brainib.grid import SimulatedGrid
from brainib.local_run import roll_of
from brainib.on_ray import worker
from brainib.on_ray.cluster import cluster
from brainib_client.cohort import Cohort
from brainib_client.store import Store
from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.study import Study
from brainib_core.training.hardware import Hardware

_START_SECONDS = 300
_IN_FLIGHT = 2  # An actor's next message is at hand, and Ray's object store never holds one for every site.


@dataclass
class _Worker:
    """An actor, the messages that wait for it, and its calls under way."""

    actor: Any
    waiting: deque[Message] = field(default_factory=deque)
    calls: int = 0


class RayGrid(SimulatedGrid):
    """``workers`` has each site's worker."""

    def __init__(self, workers: Mapping[str, _Worker]) -> None:
        super().__init__(workers)
        self._workers = workers
        self._calls: dict[Any, tuple[str, _Worker]] = {}

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = []
        for message in messages:
            pushed.append(self._identify(message))
            own = self._workers[self._names[message.metadata.dst_node_id]]
            own.waiting.append(message)
            self._feed(own)
        return pushed

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        wanted = set(message_ids)
        calls = [call for call, (message_id, _) in self._calls.items() if message_id in wanted]
        ready, _ = ray.wait(calls, timeout=self.PATIENCE_SECONDS)
        for call in ready:
            _, own = self._calls.pop(call)
            own.calls -= 1
            self._feed(own)
        return [reply for _, reply, _ in ray.get(ready)]

    def _feed(self, own: _Worker) -> None:
        while own.waiting and own.calls < _IN_FLIGHT:
            node = (message := own.waiting.popleft()).metadata.dst_node_id
            call = own.actor.run.remote(partial(worker.app_of, self._names[node]), message, "", self.context(node))
            self._calls[call] = message.metadata.message_id, own
            own.calls += 1


@contextmanager
def on_ray(
    study: Study,
    cohorts: Mapping[str, Cohort],
    hardware: Hardware,
    *,
    address: str | None,
    workers: int | None,
    say: Callable[[str], None],
) -> Iterator[SimulatedGrid]:
    """Spread the sites over a cluster's CPUs, or over ``workers`` of them."""
    with cluster(address, hardware.workers), _clear_errors(), ExitStack() as stack:
        count, needs = _room(len(cohorts), workers, hardware)
        actors = [ClientAppActor.options(scheduling_strategy="SPREAD", **needs).remote() for _ in range(count)]  # type: ignore[attr-defined]
        for actor in actors:
            stack.callback(ray.kill, actor)
        nodes = _checked_nodes(actors, say)
        say(f"Ray runs {count} actors on {len(set(nodes))} of its nodes (workers in each: {needs['num_cpus']}).")
        # A worker's current folder is not this one's.
        cohorts = {site: own._replace(store=Store(own.store.path.resolve())) for site, own in cohorts.items()}
        shares, roll = balanced({site: len(own.rows) for site, own in cohorts.items()}, count), roll_of(study, cohorts)
        hardware, homes, loading = replace(hardware, workers=needs["num_cpus"]), dict[str, _Worker](), []
        for actor, share in zip(actors, shares, strict=True):
            homes |= dict.fromkeys(share, _Worker(actor))
            loading.append(
                actor.__ray_call__.remote(worker.host, study, {s: cohorts[s] for s in share}, hardware, roll)
            )
        ray.get(loading)
        yield RayGrid({site: homes[site] for site in cohorts})


def balanced(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Deal the sites into shares, the largest first and each to the lightest share."""
    shares: list[list[str]] = [[] for _ in range(count)]
    for site in sorted(sizes, key=sizes.__getitem__, reverse=True):
        min(shares, key=lambda share: sum(sizes[one] for one in share)).append(site)
    return shares


def _room(sites: int, workers: int | None, hardware: Hardware) -> tuple[int, dict[str, int]]:
    """Return the number of actors and what each reserves: a CPU, or more if there are more CPUs than sites."""
    kind = "GPU" if hardware.device.type == "cuda" else "CPU"
    if not (offered := int(ray.cluster_resources().get(kind, 0))):
        raise BrainibError(f"The Ray cluster has no {kind}. Add a node that has one, or choose another --device.")
    if kind == "GPU":
        return min(sites, offered), {"num_cpus": workers or 1, "num_gpus": 1}
    cpus = min(offered, workers or offered)
    smallest = min(filter(None, (node["Resources"].get("CPU") for node in ray.nodes() if node["Alive"])))
    each = max(1, min(cpus // sites, int(smallest)))
    return min(sites, cpus // each, pool_size_from_resources({"num_cpus": each})), {"num_cpus": each}


def _checked_nodes(actors: list[Any], say: Callable[[str], None]) -> list[str]:
    """Wait for the actors to start with this version of the package, and return the node of each."""

    def report(actor: object) -> tuple[str, str]:  # It travels as code, so it runs where the package is missing.
        try:
            return ray.get_runtime_context().get_node_id(), version("brainib-fed")
        except ModuleNotFoundError:
            return "", "none"

    nodes, versions = zip(
        *ray.get([a.__ray_call__.remote(report) for a in actors], timeout=_START_SECONDS), strict=True
    )
    if others := set(versions) - {ours := version("brainib-fed")}:
        raise BrainibError(
            f"A Ray node has another version of brainib-fed ({listed(sorted(others))}). Install {ours} on every "
            "node: pip install '.[ray]'"
        )
    if others := set(ray.get([a.__ray_call__.remote(worker.arithmetic) for a in actors])) - {
        own := worker.arithmetic()
    }:
        say(f"Results may differ in rounding from this machine's: it has {own}, and Ray has {listed(sorted(others))}.")
    return list(nodes)


@contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.GetTimeoutError:
        raise BrainibError(
            f"The Ray cluster had no room for {_START_SECONDS} s. Wait for its other jobs, or give fewer --workers."
        ) from None
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), BrainibError | OSError | MemoryError):
            raise cause from None
        reason = str(cause or error).strip().rpartition("\n")[2].partition(". ")[0][:300]
        raise BrainibError(
            f"A Ray worker failed or was lost ({reason}). Check each node's memory and that it has brainib-fed[ray], "
            "then run the same command to resume."
        ) from error
