"""The noise of a private study, against an accountant that shares no code or method with Opacus's."""

import math

import numpy as np
import pytest
from scipy import optimize, stats

from brainib_client.private.chance import Chance
from brainib_core.evaluation.counts import histogram_tally
from brainib_core.evaluation.metrics import OverallMetrics
from brainib_core.privacy.accounting import epsilon_alone, noise_spreads, study_noise
from brainib_core.privacy.noisy_counts import BOUNDARIES, DROWNED, record_noisy
from brainib_core.protocol.jobs import planned_jobs
from brainib_core.protocol.requests import Evaluate, Fit, Level, Train
from brainib_core.protocol.study import Study, View

SITES = ["a", "b", "c", "d"]


def private_study(**settings):
    return Study(label={"positive": "yes", "negative": "no"}, views=(View(name="v", regions=6),), **settings)


def gaussian_epsilon(multipliers, delta):
    """Gaussian mechanisms compose to one, whose curve has a closed form (Balle and Wang 2018)."""
    mu = math.hypot(*(1 / own for own in multipliers))

    def excess(epsilon):
        far = math.exp(epsilon + stats.norm.logcdf(-mu / 2 - epsilon / mu))
        return stats.norm.cdf(mu / 2 - epsilon / mu) - far - delta

    return optimize.brentq(excess, 0, 1e4)


def sampled_epsilon(multipliers, sampled, rate, steps, delta, width=2e-3):
    """Convolve the privacy loss of a subject's presence, by quadrature over each mechanism's output."""
    size = 2**15

    def spectrum(sigma, rate):
        outputs = np.linspace(-9 * sigma, 1 + 9 * sigma, 200_001)
        absent = stats.norm.pdf(outputs, 0, sigma)
        present = (1 - rate) * absent + rate * stats.norm.pdf(outputs, 1, sigma)
        bins = np.rint(np.log(present / absent) / width).astype(int) % size
        return np.fft.rfft(np.bincount(bins, present / present.sum(), size))

    mass = np.fft.irfft(math.prod(spectrum(own, 1) for own in multipliers) * spectrum(sampled, rate) ** steps)
    losses = np.fft.fftfreq(size) * size * width
    return optimize.brentq(lambda at: mass @ (-np.expm1(np.minimum(at - losses, 0))) - delta, 0, 20)


def mechanisms(study, held_out_by):
    """The multiplier of each sum that a subject of site a is in, from the jobs and the noise that sites really add."""
    found = []
    for job in planned_jobs(study, "model", SITES, 1):
        requests = [Fit(study=""), Level(study=""), *[Train(study="", round=1)] * study.training.rounds]
        role = int(job.without == held_out_by)
        for request in [*requests * (not role), *[Evaluate(study="")] * bool(job.without)]:
            spreads = noise_spreads(study, SITES, request, job)[role]
            spread = math.hypot(*spreads.values()) if study.privacy.noise == "shared" else spreads["a"]
            found.append(spread / (study.privacy.clip if isinstance(request, Train) else 1))
    return found


@pytest.mark.parametrize(
    ("epsilon", "noise", "settings", "roles"),
    [
        (1, "own", {}, ["repeat-1-fold-1", "nobody"]),
        (8, "shared", {"training": {"rounds": 7}}, ["repeat-1-fold-1", "nobody"]),
        (3, "shared", {"evaluate": "loso"}, ["a"]),
        (3, "own", {"evaluate": "kfold", "folds": {"count": 4}}, ["repeat-1-fold-2"]),
        (2, "own", {"evaluate": "none"}, ["nobody"]),
    ],
)
def test_a_whole_study_spends_its_epsilon_and_no_more(epsilon, noise, settings, roles):
    study = private_study(privacy={"epsilon": epsilon, "noise": noise}, **settings)
    for role in roles:
        assert 0.97 * epsilon < gaussian_epsilon(mechanisms(study, role), 1e-5) <= epsilon


def test_sampled_rounds_agree_with_numerical_convolution():
    study = private_study(privacy={"epsilon": 3, "sample_rate": 0.2}, training={"rounds": 30})
    noise = study_noise(study, 4)
    spent = sampled_epsilon([noise.centre, noise.level, noise.members], noise.gradient, 0.2, 30, 1e-5)
    assert 0.97 * 3 < spent <= 3


def test_a_share_of_the_noise_is_never_said_to_give_more_than_it_does():
    study = private_study(privacy={"epsilon": 1, "noise": "shared"})
    true = gaussian_epsilon([own / 2 for own in mechanisms(study, "nobody")], 1e-5)
    assert true <= epsilon_alone(study, 4) < 1.15 * true


def test_the_draws_are_normal_independent_and_follow_from_the_secret_alone():
    first, other = Chance(b"1"), Chance(b"2")
    values = first.normal(100_000, "noise", 1)
    assert stats.kstest(values, "norm").pvalue > 0.01
    assert np.array_equal(values, Chance(b"1").normal(100_000, "noise", 1))
    for unrelated in (first.normal(100_000, "noise", 2), other.normal(100_000, "noise", 1)):
        assert abs(np.corrcoef(values, unrelated)[0, 1]) < 0.01
    assert stats.binomtest(sum(first.happens(0.2, at) for at in range(5_000)), 5_000, 0.2).pvalue > 0.01


@pytest.mark.parametrize("spread", [0.5, 5.0])
def test_intervals_cover_the_noise_and_the_sampling(spread):
    rng = np.random.default_rng(0)
    shares = np.diff(stats.norm.cdf(np.r_[-np.inf, BOUNDARIES, np.inf] - np.array([[-0.35], [0.35]])))
    true, covered = histogram_tally(shares).auc, []
    for _ in range(200):
        counts = np.array([rng.multinomial(90, own) for own in shares]) + rng.normal(0, spread, shares.shape)
        low, high = record_noisy(OverallMetrics(n=None), counts, spread).confidence_intervals["auc"]
        covered.append(low <= true <= high)
    assert 0.91 < np.mean(covered) < 0.995


def test_counts_that_the_noise_drowns_give_no_figure():
    metrics = record_noisy(OverallMetrics(n=None), np.random.default_rng(0).normal(2, 20, (2, 8)), 20)
    assert (metrics.auc, metrics.n, metrics.note) == (None, None, DROWNED)
