"""How a site turns each subject's Fisher z into what a model reads."""

from typing import Literal

from pydantic import field_validator

from brainib_core.errors import listed
from brainib_core.explain.plan import COVARIATES
from brainib_core.protocol.strict import Strict, in_any_case


class Features(Strict):
    """The steps, in the order ``connectivity``, ``regress``, ``harmonize``. None uses a label."""

    connectivity: Literal["fisher-z", "root"] = "fisher-z"
    regress: tuple[Literal["age", "sex", "motion"], ...] = ()
    harmonize: Literal["site", "combat", "pooled"] = "site"

    _in_any_case = field_validator("connectivity", "harmonize", mode="before")(in_any_case)

    @field_validator("regress", mode="before")
    @classmethod
    def _in_one_order(cls, given: object) -> object:
        """Take ``"age, sex"`` and ``["Sex", "age"]`` alike, ``true`` for all, and ``"none"``."""
        if isinstance(given, bool):
            return COVARIATES * given
        names = given.split(",") if isinstance(given, str) else given
        if not isinstance(names, list | tuple):
            return given
        wanted = {str(name).strip().casefold() for name in names} - {""}
        if wanted == {"none"}:
            return ()
        if unknown := sorted(wanted - set(COVARIATES)):
            raise ValueError(f"each name must be 'age', 'sex' or 'motion', not {listed(map(repr, unknown))}")
        return tuple(name for name in COVARIATES if name in wanted)

    @property
    def pooled(self) -> bool:
        """Whether each job needs every edge's mean and spread over its training sites."""
        return self.harmonize != "site"
