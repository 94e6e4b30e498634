"""Choosing each job's strength, last round and calibration on its inner folds."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from brainib_core.evaluation.calibration import Calibration, calibrate
from brainib_core.models.settings import part_names
from brainib_core.protocol.inner_folds import checked_rounds, family_weights, validated_together
from brainib_core.protocol.jobs import in_chunks
from brainib_core.protocol.requests import Job, Level, Validate
from brainib_core.protocol.study import Study
from brainib_server import rounds
from brainib_server.checkpoint import Checkpoint, JobState
from brainib_server.evaluation import counted_sites
from brainib_server.explanations.record import Values
from brainib_server.federation import Federation, Question
from brainib_server.results import Choice
from brainib_server.roster import Roster
from brainib_server.strategies.base import Vector

Choices = Mapping[str | None, Choice]
"""By what a job holds out. The halves of the sites hold out nothing, and so take the final model's."""


def validate(federation: Federation, study: Study, roster: Roster, checkpoint: Checkpoint) -> None:
    """Add the inner folds' moments to the checkpoint, if a model may stop after its round."""
    round_ = study.training.rounds if all(state.converged for state in checkpoint.jobs) else checkpoint.round
    if round_ not in checked_rounds(study):
        return
    # A sum of one site will do, as for the site's own figures. The choice then does not depend on a policy.
    states, counted = {state.job: state for state in checkpoint.jobs}, counted_sites(study, roster, min_sites=1)
    for chunk, jobs in enumerate(validated_together(list(states))):
        weights = rounds.weights_of([states[job] for job in jobs])
        asked = {
            counts: Question(Validate(study=study.digest(), jobs=tuple(jobs), round=round_, counted=counts), weights)
            for counts in (False, True)
        }
        total = federation.total({site: asked[site in counted] for site in roster})
        checkpoint.validations[f"{round_} {chunk}"] = federation.layouts.unpack(asked[True].request, total)["moments"]


def choose(
    federation: Federation, study: Study, roster: Roster, checkpoint: Checkpoint, outer: Sequence[Job]
) -> Choices:
    """Give each outer job a candidate that separates the classes best, among subjects whom it does not hold out."""
    chunks, names = validated_together([state.job for state in checkpoint.jobs]), part_names(study.model)
    for jobs in chunks:
        request = Validate(study=study.digest(), jobs=tuple(jobs), round=1, counted=True)
        replies = len(roster) * len(checked_rounds(study))
        federation.ledger.add(request, replies, federation.layouts.reply_length(request))

    def choice(job: Job) -> Choice:
        found = []
        for chunk, jobs in ((at, jobs) for at, jobs in enumerate(chunks) if jobs[0].repeat == job.repeat):
            weights = family_weights(study, roster, job, jobs)
            for round_ in checked_rounds(study):
                rows = checkpoint.validations[f"{round_} {chunk}"][list(weights)]
                if fit := calibrate(np.array(list(weights.values())) @ rows, len(names)):
                    found.append((jobs[0].strength, round_, fit))
        # Without validation, only the first part can be trusted not to have memorised.
        unchecked = Calibration([1.0] + [0.0] * (len(names) - 1), [0.0] * len(names), 0.0, 0.0, 0)
        default = study.selection.strengths[0], study.training.rounds, unchecked
        best = max((fit.separation for _, _, fit in found), default=0.0)
        near = [own for own in found if own[2].separation >= best - study.selection.tolerance * abs(best)]
        # Fewer rounds and a stronger penalty both give less away about who was trained on.
        strength, round_, fit = min(near, key=lambda candidate: (candidate[1], -candidate[0]), default=default)
        return Choice(
            held_out=job.without,
            strength=strength,
            round=round_,
            gains=dict(zip(names, fit.gains, strict=True)),
            shifts=dict(zip(names, fit.shifts, strict=True)),
            threshold=1 / (1 + math.exp(-fit.prior)),
            validated=fit.subjects,
            inner_auc=NormalDist().cdf(fit.separation / math.sqrt(2)) if found else None,
        )

    return {job.without: choice(job) for job in outer}


def start(study: Study, job: Job, choices: Choices) -> JobState:
    """Start a job with what was chosen for it, if anything was."""
    if not (choice := choices.get(job.without)):
        return rounds.start(study, job)
    state = rounds.start(study, job.model_copy(update={"strength": choice.strength}))
    calibrate_weights(study, state.weights, choice, np.zeros(len(choice.gains) + 1))
    return state


def centre(federation: Federation, study: Study, roster: Roster, states: Sequence[JobState], choices: Choices) -> None:
    """Complete the trained jobs' calibrations with their own mean scores."""
    for chunk in in_chunks(states, study, len(states[0].weights)):
        request = Level(study=study.digest(), jobs=tuple(state.job for state in chunk))
        total = federation.total(dict.fromkeys(roster, Question(request, rounds.weights_of(chunk))))
        for state, sums in zip(chunk, federation.layouts.unpack(request, total)["levels"], strict=True):
            calibrate_weights(study, state.weights, choices[state.job.without], sums)


def calibrate_weights(study: Study, weights: Vector, choice: Choice, levels: Values) -> None:
    """Put a choice into a job's weights. ``levels`` has the sum of each part over subjects, and last their number."""
    windows = rounds.fitted(study, weights)
    windows["gains"][:] = list(choice.gains.values())
    if choice.validated:  # Otherwise the model's own intercept stands.
        windows["centres"][:] = levels[:-1] / max(levels[-1], 1) + list(choice.shifts.values())
        windows["prior"][:] = math.log(choice.threshold / (1 - choice.threshold))


def last_round(study: Study, job: Job, choices: Choices) -> int | None:
    """Return the round after which a job stops early."""
    choice = choices.get(job.without)
    return choice.round if choice and choice.round < study.training.rounds else None
