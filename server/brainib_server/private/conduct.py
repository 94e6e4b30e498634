"""A private study from the roll call to its results."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from brainib_core.evaluation.membership import FALSE_POSITIVE_RATE, NO_NON_MEMBERS, Membership, margins
from brainib_core.evaluation.metrics import Metrics, OverallMetrics
from brainib_core.explain import attribution
from brainib_core.models.linear import Linear
from brainib_core.privacy.accounting import epsilon_alone, study_noise
from brainib_core.privacy.noisy_counts import DROWNED, estimate, record_noisy
from brainib_core.protocol.jobs import in_chunks, planned_jobs
from brainib_core.protocol.privacy import BINS
from brainib_core.protocol.requests import Evaluate, Fit, Train
from brainib_core.protocol.study import Study
from brainib_server.checkpoint import Checkpoint, JobState, load_checkpoint, save_checkpoint
from brainib_server.explanations.record import Explanations, Summary, save_explanations
from brainib_server.federation import Federation
from brainib_server.private import training
from brainib_server.results import Guarantee, RunResults
from brainib_server.roster import call_sites
from brainib_server.run_folder import RunFolder
from brainib_server.saving import save_models

_NO_SITE_FIGURES = "Under differential privacy a site has no figures of its own."


def conduct(
    federation: Federation, study: Study, folder: RunFolder, on_round: Callable[[Checkpoint], None], started: float
) -> RunResults:
    """Run the study, going on from its checkpoint if it has one, and save its models and its explanation."""
    assert study.privacy
    sites, (_, region_digest) = federation.sites, call_sites(federation, study)
    if folder.checkpoint.exists():
        checkpoint = load_checkpoint(folder.checkpoint)
    else:
        checkpoint = training.start(federation, study, planned_jobs(study, "model", sites, 1))
    origin, states = started - checkpoint.seconds, checkpoint.jobs
    on_round(checkpoint)
    for _ in training.train(federation, study, checkpoint):
        checkpoint.seconds = time.monotonic() - origin
        save_checkpoint(folder.checkpoint, checkpoint)
        on_round(checkpoint)
    for kind, times in ((Fit(study=""), 1), (Train(study="", round=1), checkpoint.round)):
        for chunk in in_chunks([state.job for state in states], study, federation.layouts.room(kind)):
            request = kind.model_copy(update={"jobs": tuple(chunk)})
            federation.ledger.add(request, len(sites) * times, federation.layouts.reply_length(request))
    training.standardize(federation, study, states)
    save_models(folder, study, states, region_digest)
    if study.explain.enabled:
        save_explanations(folder.explanations, _explanation(study, states[0]))
    overall, membership = _evaluate(federation, study, states)
    return RunResults(
        model=study.model.name,
        evaluate=study.evaluate,
        label=study.label,
        overall=overall,
        sites=dict.fromkeys(sites, Metrics(n=None, note=_NO_SITE_FIGURES)),
        rounds=checkpoint.round,
        converged=None,
        seconds=round(time.monotonic() - origin, 2),
        score_histogram=None,
        curves=[],
        membership=membership,
        privacy=Guarantee(
            epsilon=study.privacy.epsilon,
            delta=study.privacy.delta,
            relies_on_other_sites=study.privacy.noise == "shared" and len(sites) > 1,
            epsilon_alone=epsilon_alone(study, len(sites)),
            noise_multipliers=study_noise(study, len(sites))._asdict(),
            trained_on=round(states[0].memory["subjects"][0]),
        ),
    )


def _evaluate(federation: Federation, study: Study, states: Sequence[JobState]) -> tuple[OverallMetrics, Membership]:
    assert study.privacy
    if study.evaluate == "none":
        return OverallMetrics(n=None, note="Not evaluated: no subject was held out."), Membership(note=NO_NON_MEMBERS)
    folds = [state for state in states if state.job.without]
    _, sums, spreads = zip(*training.noisy_sums(federation, study, Evaluate(study=study.digest()), folds), strict=True)
    members, others = np.sum(sums, axis=0).reshape(2, 2, BINS)
    member_spread, spread = np.linalg.norm(spreads, axis=0)
    overall = record_noisy(OverallMetrics(n=None), others, spread)
    times = max(len(folds) - 1, 1)  # That each subject is a member, which must not narrow the interval.
    counts, noise = margins(np.array([others, members / times])), np.sqrt(2) * np.array([spread, member_spread / times])
    if not (found := estimate(lambda tally: tally.auc, counts, noise)):
        return overall, Membership(note=DROWNED)
    note = "The noise hides how many members it finds at 1% false positives."
    if (most := math.exp(study.privacy.epsilon) * FALSE_POSITIVE_RATE + study.privacy.delta) < 1:
        note += f" The guarantee holds any attack there to {math.ceil(100 * most)}%."
    else:
        note += " An epsilon this large allows such an attack to succeed. A smaller one limits it."
    return overall, Membership(auc=found[0], auc_interval=found[1], note=note)


def _explanation(study: Study, state: JobState) -> Explanations:
    """Explain the model on stand-ins. Sums of the subjects' own contributions would be lost in their noise."""
    flat, subjects = training.stand_ins(study, state)
    if isinstance(flat.model, Linear):  # What the stand-ins would give, but for their sampling error.
        push = (flat.model.weight * flat.model.fitted.gains).detach().double() * training.MEAN_SIZE
        arrays = {"importance": push.abs(), "push": push}
    else:
        added = attribution.contributions(flat.model, subjects, study.edges)
        features = torch.from_numpy(np.concatenate(training.stand_in_features(study), axis=1))
        arrays = {"importance": attribution.importance(added), "push": attribution.push(added, features)}
    return Explanations(Summary(min_sites=1, counted=[]), {name: own.numpy() for name, own in arrays.items()})
