"""What training sends and does at a site, in words and bytes: inner folds, pooled moments and regression."""

import numpy as np
from rich.filesize import decimal

from brainib_client.cohort import Cohort
from brainib_core.errors import listed
from brainib_core.explain.plan import COVARIATES
from brainib_core.protocol.inner_folds import GROUPS, checked_rounds, needs_blocks, validated_together
from brainib_core.protocol.layouts import Layouts
from brainib_core.protocol.proposal import Proposal
from brainib_core.protocol.requests import LOSSES, REPLY_DTYPE, Fit, Request, Stage, Train, Validate
from brainib_core.protocol.study import Study

_MOMENTS = (
    "masked, and zeros if this site has one class or its figures are withheld: each class's count, and the class "
    "difference and covariance of the inner folds' scores. Such a sum may be of this site alone, whatever "
    "min_sites is."
)
_LEVELS = "for each model, masked: the mean of each part of its score."
_POOLED = (
    "masked: each edge's mean and variance. From these the coordinator can work out this site's own, and those of "
    "its blocks if it has any."
)
ANY_TRAINING = [
    "With inner folds, every round, masked: the same losses and updates for each of them.",
    f"With inner folds, up to 6 times, {_MOMENTS}",
    f"With inner folds, once {_LEVELS}",
    f"With combat or pooled, once for each model and inner fold, {_POOLED}",
]


class Volumes:
    """The bytes that one site sends, as ``released.json`` counts them."""

    def __init__(self, proposal: Proposal) -> None:
        from brainib_core.models.registry import state_size  # It loads PyTorch.

        self.study = study = proposal.study
        size = state_size(study.model, study.regions, study.extras)
        self.weights = size - study.extras.size
        self._layouts, self._digest = Layouts(study, size), study.digest()
        self.stages = self._layouts.stages
        self.jobs = {stage: tuple(proposal.jobs(stage)) for stage in self.stages}

    def training(self, stage: Stage) -> int:
        """Return the most that a stage's rounds send."""
        return self._round(stage) * self.stages[stage].training.rounds

    def every_round(self, stage: Stage) -> str:
        """Say how much a stage sends in a round, and in all."""
        return f"Every round ({decimal(self._round(stage))}; at most {decimal(self.training(stage))} in all)"

    def validation(self) -> int:
        """Return what all validations of the inner folds send."""
        chunks = validated_together(self.jobs["selection"])
        once = (Validate(study=self._digest, jobs=tuple(jobs), round=1, counted=True) for jobs in chunks)
        return sum(map(self._bytes, once)) * len(checked_rounds(self.study))

    def moments(self) -> int:
        """Return what the pooled moments of all models send."""
        stages = (stage for stage, own in self.stages.items() if own.features.pooled)
        return sum(self._bytes(Fit(study=self._digest, stage=stage, jobs=self.jobs[stage])) for stage in stages)

    def _round(self, stage: Stage) -> int:
        return self._bytes(Train(study=self._digest, stage=stage, jobs=self.jobs[stage], round=1))

    def _bytes(self, request: Request) -> int:
        return self._layouts.reply_length(request) * np.dtype(REPLY_DTYPE).itemsize


def training_lines(volumes: Volumes) -> list[str]:
    """Say what the inner folds and the pooled moments send."""
    study, lines = volumes.study, []
    if study.selection.enabled:
        checks = len(checked_rounds(study))
        lines += [
            f"{volumes.every_round('selection')}, masked: {LOSSES} mean losses and an update for each of "
            f"{len(volumes.jobs['selection'])} inner folds.",
            f"{'Once' if checks == 1 else f'{checks} times'} ({decimal(volumes.validation())} in all), {_MOMENTS}",
            f"Once {_LEVELS}",
        ]
    if study.features.pooled:
        models = "model and inner fold" if study.selection.enabled else "model"
        lines.append(f"Once for each {models} ({decimal(volumes.moments())} in all), {_POOLED}")
    return lines


def on_blocks(proposal: Proposal) -> str:
    """Say what blocks mean for later studies, if this one has any."""
    if not needs_blocks(proposal.study, len(proposal.roster)):
        return ""
    later = (
        "Once they are released, no later study can split these subjects into blocks by another label, and "
        "forgetting one subject takes at least their whole block out of later studies."
    )
    if proposal.study.in_blocks:
        return (
            f"These blocks are permanent. {later} A fold can hold out several very small sites whole, and its sums "
            "then have fewer sites than min_sites."
        )
    return (
        f"With fewer than {GROUPS} sites, the inner folds split this site's subjects into blocks. {later} To avoid "
        "that, ask the coordinator for --no-selection."
    )


def on_regression(study: Study, cohort: Cohort) -> str:
    """Say which of the study's covariates this site takes out for training, and which it leaves in."""
    if not study.features.regress:
        return ""
    from brainib_client.adjustment import training_regressors  # It loads PyTorch.

    trained = cohort.trainable(study.min_group)
    cells = [own[trained] for own in (cohort.labels, cohort.blocks, cohort.subgroups) if own is not None]
    columns = training_regressors(study, cohort.covariates()[trained], cohort.families()[trained], cells)
    used = [name for name, column in zip(COVARIATES, columns.T, strict=True) if column.any()]
    sentences = [f"For training, this site regresses out {listed(used)}. The slopes stay here."] * bool(used)
    if left := [name for name in study.features.regress if name not in used]:
        sentences.append(
            f"For training, it leaves in {listed(left)}: too few values are known or differ, or a subject would "
            "stand out."
        )
    return " ".join(sentences)
