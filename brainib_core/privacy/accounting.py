"""From a study's epsilon and delta to the noise of each release, by Opacus's PRV accountant.

Every release is a sum over subjects of vectors no longer than its bound, plus Gaussian noise of a multiple of that
bound. For each job a subject is either trained on or tested on, by a secret draw that involves nobody else, and
spends only on the releases of that role.
"""

import logging
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from brainib_core.protocol.privacy import Privacy
from brainib_core.protocol.requests import Evaluate, Fit, Job, Request, Train
from brainib_core.protocol.study import Study

Step = tuple[float, float, int]
"""A noise multiplier, a sample rate, and how often that mechanism runs."""

# Shares of the budget, in the sense in which Gaussian mechanisms add up: as inverse variances.
_CENTRE, _LEVEL, _MEMBERS, _TEST = 0.1, 0.03, 0.03, 0.25
_TOLERANCE = 0.002
_CALIBRATING = threading.Lock()


class Noise(NamedTuple):
    """Each release's noise multiplier. ``members`` and ``test`` are for the two histograms of scores."""

    centre: float
    gradient: float
    level: float
    members: float
    test: float


class Exposure(NamedTuple):
    """The most that one subject takes part in. ``apart`` says that nobody is both trained and tested on."""

    trained: int
    tested: int
    rounds: int
    apart: bool


def exposure(study: Study, sites: int) -> Exposure:
    """Count a subject's jobs. Cross-validation has the final model beside the folds."""
    trained = {"loso": sites, "kfold": study.folds.count}.get(study.evaluate, 1)
    return Exposure(trained, int(study.evaluate != "none"), study.training.rounds, study.evaluate == "holdout")


def histories(noise: Noise, privacy: Privacy, jobs: Exposure) -> list[list[Step]]:
    """Return the mechanisms that a subject passes through, for each role that they can have in the study."""
    once = (noise.centre, noise.level, *[noise.members] * jobs.tested)
    sampled = privacy.sample_rate < 1
    # Without sampling, Gaussian mechanisms compose to one exactly.
    precision = sum(own**-2 for own in once) + (0 if sampled else jobs.rounds / noise.gradient**2)
    trained = [((jobs.trained * precision) ** -0.5, 1.0, 1)]
    trained += [(noise.gradient, privacy.sample_rate, jobs.trained * jobs.rounds)] * sampled
    tested = [(noise.test, 1.0, 1)] * jobs.tested
    return [trained, tested] if jobs.apart else [trained + tested]


def epsilon_of(history: list[Step], delta: float, precision: float = 0.01) -> float:
    """Return an upper bound on the epsilon of these mechanisms together, at most twice ``precision`` too high."""
    return _accounted("prv", history, delta, eps_error=precision)


def _accounted(method: str, history: list[Step], delta: float, **options: float) -> float:
    logging.root.addHandler(guard := logging.NullHandler())  # Otherwise Opacus sets the process's logging up.
    from opacus.accountants import create_accountant  # It takes seconds to load.

    logging.root.removeHandler(guard)
    accountant = create_accountant(method)
    accountant.history = history
    with warnings.catch_warnings(action="ignore"):  # It takes the logarithm of 0 at a sample rate of 1.
        return float(accountant.get_epsilon(delta, **options))


def study_noise(study: Study, sites: int) -> Noise:
    """Return the least noise with which no subject spends more than the study's epsilon."""
    assert study.privacy
    with _CALIBRATING:  # A simulation's sites all ask at once.
        return _calibrated(study.privacy, exposure(study, sites))


def noise_spreads(study: Study, sites: Sequence[str], request: Request, job: Job) -> list[dict[str, float]]:
    """Return the standard deviation that each site adds to the sum over a job's trainees, then over those held out."""
    assert study.privacy
    noise, shared = study_noise(study, len(sites)), study.privacy.noise == "shared"

    def among(adding: Sequence[str], spread: float) -> dict[str, float]:
        return {site: spread / math.sqrt(len(adding) if shared else 1) for site in adding}

    training = [site for site in sites if job.uses(site)]
    if isinstance(request, Evaluate):
        return [among(training, noise.members), among([job.held_out] if job.held_out else sites, noise.test)]
    if isinstance(request, Train):
        return [among(training, noise.gradient * study.privacy.clip)]
    return [among(training, noise.centre if isinstance(request, Fit) else noise.level)]


def epsilon_alone(study: Study, sites: int) -> float:
    """Return the epsilon that a site's own noise gives, should every other site add none."""
    assert study.privacy
    if study.privacy.noise == "own":
        return study.privacy.epsilon
    shares = Noise(*(own / math.sqrt(sites) for own in study_noise(study, sites)))
    if study.evaluate == "loso":  # A site is alone in its test figures, and adds all of their noise.
        shares = shares._replace(test=study_noise(study, sites).test)
    # The Renyi accountant's bound is looser, but stays quick and finite where there is little noise.
    roles = histories(shares, study.privacy, exposure(study, sites))
    return max(_accounted("rdp", own, study.privacy.delta) for own in roles)


@cache
def _calibrated(privacy: Privacy, jobs: Exposure) -> Noise:
    def noise(scale: float, test_scale: float) -> Noise:
        own = 1 - _TEST * (jobs.tested and not jobs.apart)
        centre, level, members = (
            scale * math.sqrt(jobs.trained / (own * share)) for share in (_CENTRE, _LEVEL, _MEMBERS)
        )
        steps = jobs.trained * jobs.rounds / (own * (1 - _CENTRE - _LEVEL - _MEMBERS * jobs.tested))
        # What a sampled Gaussian mechanism tends to over many steps (Bu et al. 2020). The accountant has the last word.
        rate = privacy.sample_rate
        gradient = scale * math.sqrt(steps) if rate == 1 else math.log1p(1 / (steps * (scale * rate) ** 2)) ** -0.5
        return Noise(centre, gradient, level, members, test_scale if jobs.apart else scale / math.sqrt(_TEST))

    def spent(history: list[Step]) -> float:
        return epsilon_of(history, privacy.delta, max(privacy.epsilon, 1) * _TOLERANCE)

    def least(cost: Callable[[float], float], scale: float) -> float:
        """Epsilon falls about as the inverse of the scale, so a few steps find it. It ends on the safe side."""
        while not 1 - 5 * _TOLERANCE < (ratio := cost(scale) / privacy.epsilon) <= 1:
            scale *= (ratio * (1 + 2 * _TOLERANCE)) ** 0.7
        return scale

    single = least(lambda scale: spent([(scale, 1.0, 1)]), 4 / privacy.epsilon)
    return noise(least(lambda scale: spent(histories(noise(scale, single), privacy, jobs)[0]), single), single)
