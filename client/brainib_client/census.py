"""What a site says about its subjects: how their scans were prepared, who was left out, and its row of Table 1.

Age is given for both classes or for neither, and so is sex: a study of another label gives the site's total.
"""

import math
import secrets
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from brainib_client.cohort import Cohort, Demographics
from brainib_client.covariates import FEMALE, MALE, correction_spread, named_sexes, quantity
from brainib_client.exclusion_counts import count_exclusions
from brainib_client.subtraction import Group, exposes, top_up
from brainib_core.protocol.census import EXCLUSION_REASONS, Pooling, Verdict
from brainib_core.protocol.denoising import Preparation
from brainib_core.protocol.requests import Account, Counting, Pool, Tabulate
from brainib_core.protocol.study import Study

_MAX_AGE = 50_000  # A life in days.
_MAX_SHARE = 0.75
"""The most that one person may have of a group's sum of squares. Beyond it, the mean and the SD give their age."""
_VETO_NOISE = 1 << 16  # The most that fits every study's fixed point.


class Told(BaseModel):
    """What has left in one study. ``sexes`` left in a sum over ``pool`` if there is one, and otherwise as counts."""

    excluded: dict[str, int] | None = None
    classes: bool = False
    ages: dict[str, float] = {}
    sexes: dict[str, str] = {}
    pool: tuple[str, ...] = ()

    def renamed(self, names: Mapping[str, str]) -> Told:
        """Keep the subjects in ``names``, under those names."""
        ages = {names[who]: age for who, age in self.ages.items() if who in names}
        sexes = {names[who]: sex for who, sex in self.sexes.items() if who in names}
        return self.model_copy(update={"ages": ages, "sexes": sexes})


class Division(NamedTuple):
    """A study's subjects with their classes and subgroups (-1 for none). It is ``bereft`` if one has been forgotten."""

    classes: Mapping[str, bool]
    subgroups: Mapping[str, int]
    told: Told = Told()
    bereft: bool = False

    def groups(self, values: Mapping[str, Hashable]) -> list[Group]:
        """Group the subjects of ``values`` by class and value. A forgotten subject may have been in any group."""
        cells = {who: (self.classes[who], value) for who, value in values.items()}
        found = [frozenset(who for who in cells if cells[who] == cell) for cell in set(cells.values())]
        return [group | {f"forgotten beside {sorted(group)}"} if self.bereft else group for group in found]

    def by_class(self, subjects: Iterable[str]) -> list[Group]:
        """Group some subjects by class."""
        return self.groups(dict.fromkeys(subjects))

    def by_sex(self, sexes: Mapping[str, str]) -> list[Group]:
        """Return the women and the men of each class, and of both together."""
        alike = [{who: sex for who in sexes if sexes[who] == sex} for sex in (FEMALE, MALE)]
        return [group for members in alike if members for group in (frozenset(members), *self.groups(members))]

    def by_subgroup(self) -> list[Group]:
        """Group by class those who are in a subgroup."""
        return self.groups({who: at for who, at in self.subgroups.items() if at >= 0})


class History(NamedTuple):
    """A site's earlier studies. ``names`` are the cohort's subjects in them, and ``families`` has everyone's."""

    names: Sequence[str]
    families: Mapping[str, Hashable]
    min_group: int
    min_sites: int = 1
    earlier: Sequence[Division] = ()


class Census:
    """A cohort's figures, and the verdict on each. A simulated site has no ``history``."""

    def __init__(self, cohort: Cohort, study: Study, history: History | None = None) -> None:
        rows = list(map(str, range(len(cohort.rows))))
        self._history = history or History(rows, dict(zip(rows, cohort.families(), strict=True)), study.min_group)
        names, earlier = self._history.names, self._history.earlier
        subgroups = {} if cohort.subgroups is None else dict(zip(names, cohort.subgroups.tolist(), strict=True))
        self._own = Division(dict(zip(names, cohort.labels.tolist(), strict=True)), subgroups)
        self.preparation = _preparation(cohort, study)
        self.verdicts = dict.fromkeys(("exclusions", "classes", "age", "sex"), Verdict.NOT_APPROVED)
        self.excluded: dict[str, int] = {}
        self.pooling = Pooling.NO
        self.withholds_subgroups = self._subgroups_expose(cohort)
        self._ages: dict[str, float] = {}
        self._sexes: dict[str, str] = {}
        if not (columns := cohort.codes.demographics):
            return
        counted = [old.told.excluded for old in earlier if old.told.excluded is not None]
        self.verdicts["exclusions"], self.excluded = count_exclusions(
            cohort.exclusions, self._history.min_group, counted
        )
        self.verdicts |= dict.fromkeys(("classes", "age", "sex"), self._judge_classes())
        if self._gives("classes"):
            self.verdicts |= {"age": self._judge_ages(cohort, columns), "sex": self._judge_sexes(cohort, columns)}

    def answer(self, request: Counting) -> dict[str, ArrayLike]:
        """Return the parts of a reply."""
        if isinstance(request, Account):
            counts = [self.excluded.get(reason, 0) for reason in EXCLUSION_REASONS]
            return {"preparation": self.preparation, "verdict": self.verdicts["exclusions"], "excluded": counts}
        if isinstance(request, Tabulate):
            verdicts = [self.verdicts[figure] for figure in ("classes", "age", "sex")]
            return {"verdicts": verdicts, "pooling": self.pooling, **self.table()}
        if self._joins(request):
            return {"sexes": self._sex_counts(), "vetoes": 0}
        # Zeros would leave the others' sum, which less an earlier one could be a single site's.
        return {"sexes": [secrets.randbelow(_VETO_NOISE) for _ in range(4)], "vetoes": 1}

    def table(self) -> dict[str, list[list[float]]]:
        """Return each class's size, its age figures and its counts by sex, or zeros."""
        classes = [[who for who, label in self._own.classes.items() if label == side] for side in (False, True)]
        return {
            "subjects": [[len(members) * self._gives("classes")] for members in classes],
            "ages": [self._age_figures(members if self._gives("age") else []) for members in classes],
            "sexes": np.multiply(self._sex_counts(), self._gives("sex")).tolist(),
        }

    def told(self, request: Counting, site: str, before: Told) -> Told:
        """Add what the reply to a request tells."""
        news: dict[str, object] = {}
        if isinstance(request, Account):
            news = {"excluded": self.excluded} if self._gives("exclusions") else {}
        elif isinstance(request, Tabulate):
            news = {"classes": self._gives("classes"), "ages": self._ages if self._gives("age") else {}}
            news |= {"sexes": self._sexes, "pool": ()} if self._gives("sex") else {}
        elif site in request.sites and self._joins(request):
            news = {"sexes": self._sexes, "pool": request.sites}
        return before.model_copy(update=news)

    def withheld(self) -> list[str]:
        """Return the figures that the site does not give."""
        return [figure for figure in self.verdicts if not self._gives(figure)]

    def _gives(self, figure: str) -> bool:
        return self.verdicts[figure] == Verdict.GIVEN

    def _hides(self, group: Group) -> bool:
        families = self._history.families
        return len({families[who] for who in group if who in families}) >= self._history.min_group

    def _subgroups_expose(self, cohort: Cohort) -> bool:
        """Where the subgroups or the classes follow sex, the subgroups' sizes are counts by sex too."""
        own, columns = self._own, cohort.codes.demographics
        earlier = [old for old in self._history.earlier if old.told.sexes]
        sexes = {who: sex for old in earlier for who, sex in old.told.sexes.items() if sex and who in own.classes}
        pairs = {(own.classes[who], sex) for who, sex in sexes.items()}
        label_is_sex = len(pairs) == len(dict(pairs)) == len(set(sexes.values())) == 2
        if not (own.by_subgroup() and (label_is_sex or (columns and columns.sex == cohort.codes.subgroup))):
            return False
        # A pool, less the cells that its other sites give in subgroups, would be the last one's.
        known = [group for old in earlier for group in old.groups(old.told.sexes)]
        return any(old.told.pool for old in earlier) or exposes(own.by_subgroup(), self._hides, known)

    def _judge_classes(self) -> Verdict:
        own, earlier = self._own.by_class(self._own.classes), self._history.earlier
        if exposes(own, self._hides):
            return Verdict.SMALL_CLASS
        known = [group for old in earlier if old.told.classes for group in old.by_class(old.classes)]
        scored = [group for old in earlier for group in old.by_class(old.classes)]
        return Verdict.NEAR_EARLIER if exposes(own, self._hides, known, scored) else Verdict.GIVEN

    def _judge_ages(self, cohort: Cohort, columns: Demographics) -> Verdict:
        read = zip(self._history.names, map(quantity, cohort.cells(columns.age)), strict=False)
        self._ages = {who: age for who, age in read if columns.age and 0 <= age <= _MAX_AGE}
        if not self._ages:
            return Verdict.NO_COLUMN
        earlier, own = self._history.earlier, self._own.by_class(self._ages)
        ages = {who: age for old in earlier for who, age in old.told.ages.items()} | self._ages

        def hides(group: Group) -> bool:
            return self._hides(group) and not self._dominated({who: ages[who] for who in group if who in ages})

        if len(own) < len(set(self._own.classes.values())) or exposes(own, hides):
            return Verdict.TOO_FEW
        known = [(group, old.told.ages) for old in earlier for group in old.by_class(old.told.ages)]
        corrected = any(self._few_corrected(sorted(new & group), before) for new in own for group, before in known)
        return (
            Verdict.NEAR_EARLIER if corrected or exposes(own, hides, (group for group, _ in known)) else Verdict.GIVEN
        )

    def _dominated(self, ages: Mapping[str, float]) -> bool:
        mean, squares = np.mean(list(ages.values())), dict[Hashable, float]()
        for who, age in ages.items():
            family = self._history.families[who]
            squares[family] = squares.get(family, 0) + (age - mean) ** 2
        return bool(max(squares.values()) > _MAX_SHARE * sum(squares.values()) + 1e-12)

    def _few_corrected(self, subjects: Sequence[str], before: Mapping[str, float]) -> bool:
        if not (changed := frozenset(who for who in subjects if before[who] != self._ages[who])):
            return False
        spread = correction_spread(np.array([[ages[who] for who in subjects] for ages in (before, self._ages)]))
        return not self._hides(changed) or (spread is not None and spread < self._history.min_group)

    def _age_figures(self, members: Sequence[str]) -> list[float]:
        """Return how many have an age, its mean and its SD. A few who lack one are not mentioned."""
        if not (ages := [self._ages[who] for who in members if who in self._ages]):
            return [0, 0, 0]
        mean, lacking = math.fsum(ages) / len(ages), frozenset(members) - self._ages.keys()
        decimals = min(1, 3 - len(str(int(mean))))  # Three digits, so that months or days tell no more than years.
        size = len(ages) if self._hides(lacking) else len(members)
        return [size, round(mean, decimals), round(float(np.std(ages, ddof=1)), decimals)]

    def _judge_sexes(self, cohort: Cohort, columns: Demographics) -> Verdict:
        if not columns.sex:
            return Verdict.NO_COLUMN
        if (read := named_sexes(cohort.cells(columns.sex), columns.sex_names)) is None:
            return Verdict.UNDECLARED
        if not any(read):
            return Verdict.NO_COLUMN
        recorded, earlier = dict(zip(self._history.names, read, strict=True)), self._history.earlier
        for side in (False, True):
            members = [who for who, label in self._own.classes.items() if label == side]
            cells = {sex: [who for who in members if recorded[who] == sex] for sex in (FEMALE, MALE, "")}
            top_up(cells[""], (cells[FEMALE], cells[MALE]), self._hides)
            if any(recorded[who] and not cells[recorded[who]] for who in members):
                return Verdict.TOO_FEW  # A count of 0 would be false.
            self._sexes |= {who: sex for sex, cell in cells.items() for who in cell}

        def of_one_sex(groups: Iterable[Group]) -> list[Group]:
            """The size of a class or subgroup that follows sex is one more count by sex."""
            return [group for group in groups if len({recorded.get(who) for who in group} - {None, ""}) == 1]

        own, classes = self._own.groups(self._sexes), self._own.by_class(self._sexes)
        subgroups = of_one_sex(group for study in (self._own, *earlier) for group in study.by_subgroup())
        labels = of_one_sex(group for old in earlier for group in old.by_class(old.classes) if group not in classes)
        if exposes(own, self._hides, classes, of_one_sex(self._own.by_subgroup())):
            self.pooling = Pooling.NO if subgroups or labels else self._pooling()
            return Verdict.TOO_FEW
        known = [group for old in earlier if not old.told.pool for group in old.groups(old.told.sexes)]
        near = exposes(own, self._hides, classes + known, subgroups + labels)
        pooled = any(self._near_pooled(old) for old in earlier if old.told.pool)
        return Verdict.NEAR_EARLIER if near or pooled else Verdict.GIVEN

    def _near_pooled(self, old: Division) -> bool:
        """A cell of a pool, less what its other sites gave for it later, would be the last one's."""
        before, now = old.by_sex(old.told.sexes), self._own.by_sex(self._sexes)
        return not all(self._hides(first ^ second) for first in before for second in now)

    def _pooling(self) -> Pooling:
        """Offer the counts only if none by sex have left, or these very ones in a pool.

        Two sums would differ by this site's change, even of its codes, and a sum less known counts is of fewer sites.
        """
        for old in self._history.earlier:
            same = (old.told.sexes, old.classes) == (self._sexes, self._own.classes) and not old.bereft
            if old.told.sexes and not (same and old.told.pool):
                return Pooling.NO
        return Pooling.MIXED if np.all(self._sex_counts()) else Pooling.YES

    def _joins(self, request: Pool) -> bool:
        """Join one set of sites only, ever: the sums of two sets would differ by a few sites' counts."""
        history = self._history
        same = all(old.told.pool in ((), request.sites) for old in history.earlier)
        return bool(self.pooling) and same and len(request.sites) >= max(history.min_sites, history.min_group)

    def _sex_counts(self) -> list[list[int]]:
        counts = Counter((self._own.classes[who], sex) for who, sex in self._sexes.items())
        return [[counts[side, sex] for sex in (FEMALE, MALE)] for side in (False, True)]


def _preparation(cohort: Cohort, study: Study) -> Preparation:
    subjects = (cohort.store.manifest.subjects[row] for row in cohort.rows)
    views = study.stored_views  # A study under review may name one that the store lacks.
    found = {scan.preparation for subject in subjects for at, scan in enumerate(subject.scans) if at in views}
    return found.pop() if len(found) == 1 else Preparation.IN_PART
