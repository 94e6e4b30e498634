"""One run of a study by one roster: the thing that a site approves."""

import secrets
from importlib.metadata import version
from typing import Literal, Self

from pydantic import Field, model_validator

from brainib_core.protocol.fixed_point import MAX_SITES
from brainib_core.protocol.identity import Card, digest_of, plain_name
from brainib_core.protocol.jobs import planned_jobs, stages
from brainib_core.protocol.requests import Job, Stage
from brainib_core.protocol.strict import Strict
from brainib_core.protocol.study import Study

SOFTWARE = version("brainib-fed")
MAX_VIEWS = 32
MIN_SITES = 3
"""The least number of sites in a deployment's sums, unless a policy or a proposal says otherwise."""


class Proposal(Strict):
    """``run`` is random, so an approval covers one run, and no two runs share a mask.

    An explanation or a membership check whose sum would have fewer than ``min_sites`` sites is left out.
    """

    format: Literal["brainib-proposal-1"] = "brainib-proposal-1"
    software: str = Field(default=SOFTWARE, pattern=r"^[\w.+!-]{1,40}$")
    run: str = Field(default_factory=lambda: secrets.token_hex(16), pattern=r"^[0-9a-f]{32}$")
    study: Study
    roster: tuple[Card, ...] = Field(min_length=1, max_length=MAX_SITES)
    min_sites: int = Field(default=MIN_SITES, ge=1)

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        study, keys = self.study, {key for card in self.roster for key in card.keys()}  # noqa: SIM118
        if len({name.casefold() for name in self.sites}) < len(self.roster) or len(keys) < 3 * len(self.roster):
            raise ValueError("two sites of the roster share a name or a key")
        if study.evaluate == "loso" and len(self.roster) < 2:
            raise ValueError("leave-one-site-out needs two sites: enroll another, or use --evaluate kfold")
        if len(study.views) > MAX_VIEWS:
            raise ValueError(f"a study has at most {MAX_VIEWS} views")
        for name in (study.label.positive, study.label.negative, *(view.name for view in study.views)):
            plain_name(name)
        for text in (
            *study.subgroup_names,
            study.subgroups.column if study.subgroups else "",
            study.folds.group_column,
        ):
            plain_name(text or "none")
        for view in study.views:
            plain_name(view.atlas or "none")
        return self

    @property
    def sites(self) -> list[str]:
        """The roster's names, sorted."""
        return sorted(card.name for card in self.roster)

    @property
    def contributors(self) -> int:
        """The least number of sites whose values are in a sum."""
        # A fold can hold a small site out whole, too.
        training = max(len(self.roster) - (self.study.evaluate != "none"), 1)
        if self.study.selection.enabled:
            training = min([training, *(len(job.half) for job in self.jobs("selection") if job.half)])
        # Sites whose figures are withheld stay out of the explanations and the membership check.
        some = not self.study.privacy and (self.study.explain.enabled or self.study.evaluate != "none")
        return min(training, self.min_sites) if some else training

    def jobs(self, stage: Stage) -> list[Job]:
        """Return a stage's jobs, without their sizes."""
        return planned_jobs(self.study, stage, self.sites, self.min_sites)

    def repeats_rounds_of(self, other: Proposal) -> bool:
        """Say whether the two would sum the same first round over different sites."""
        ours, theirs = (
            {(part.seed, part.model.name, *part.regions) for part in stages(study).values()}
            for study in (self.study, other.study)
        )
        return bool(ours & theirs) and self.sites != other.sites

    def text(self) -> str:
        """Return the JSON that travels, and whose hash sites pin."""
        return self.model_dump_json(indent=1)


def proposal_id(text: str) -> str:
    """Return the hash of a proposal's text. It names the study to users."""
    return digest_of("proposal", text).hex()[:32]
