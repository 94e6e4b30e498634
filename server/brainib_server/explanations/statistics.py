"""From the sums to figures with intervals."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from brainib_core.evaluation.metrics import FOLD_DEPENDENCE, Interval, Z, auc_interval
from brainib_core.explain.plan import CONDITIONS, SHARES, Condition, edges_in, top_edges
from brainib_core.protocol.layouts import Parts
from brainib_server.explanations.record import Agreement, Fidelity, Score, Values


def agreement(first: Values, second: Values) -> Agreement:
    """Compare two rankings. A constant one has no correlation."""
    correlation = float(stats.spearmanr(first, second).statistic) if np.ptp(first) and np.ptp(second) else None
    return Agreement(correlation=correlation, overlap=float(np.isin(top_edges(first), top_edges(second)).mean()))


def edge_effects(sums: Values) -> dict[str, Values]:
    """Return each edge's effect, its standard error, p and Benjamini and Hochberg's q. An untested edge has NaN."""
    tested = (sums[1:] > 0).all(axis=0)
    total, variance, weight = np.where(tested, sums, np.nan)
    p, q = special.erfc(np.abs(total) / np.sqrt(2 * variance)), np.full(len(total), np.nan)
    q[tested] = stats.false_discovery_control(p[tested])
    return {"effect": total / weight, "effect_se": np.sqrt(variance) / weight, "p": p, "q": q}


class Probed:
    """The summed replies to ``Probe``, from sites with these numbers of positives and negatives."""

    def __init__(self, sums: Parts, sizes: Sequence[tuple[float, float]]) -> None:
        subjects = sum(map(sum, sizes))
        self._sizes = sizes
        self._auc, self._accuracy, self._error = (
            dict(zip(CONDITIONS, (values / subjects).tolist(), strict=True))
            for values in (sums["auc"], sums["correct"], np.sqrt(sums["variance"]))
        )

    def score(self, name: str) -> Score:
        """Return the figures of a condition that removes no edge."""
        condition = Condition(name)
        auc = self._auc[condition]
        change = auc - self._auc[Condition("whole")]
        return Score(
            auc=auc,
            auc_interval=auc_interval(auc, self._sizes),
            accuracy=self._accuracy[condition],
            change=change,
            change_interval=self._interval(change, condition),
        )

    def fidelity(self, edges: int) -> list[Fidelity]:
        """Return Table IX."""
        rows = []
        for share in SHARES:
            keep, remove = Condition("keep", share), Condition("remove", share)
            draws = [condition for condition in CONDITIONS if condition[:2] == ("random", share)]
            random = np.array([self._auc[draw] for draw in draws])
            gap = float(random.mean()) - self._auc[remove]
            rows.append(
                Fidelity(
                    share=share,
                    edges=edges_in(share, edges),
                    keep_auc=self._auc[keep],
                    keep_accuracy=self._accuracy[keep],
                    remove_auc=self._auc[remove],
                    remove_accuracy=self._accuracy[remove],
                    random_auc=random.mean(),
                    random_accuracy=math.fsum(self._accuracy[draw] for draw in draws) / len(draws),
                    random_range=(float(np.quantile(random, 0.025)), float(np.quantile(random, 0.975))),
                    gap=gap,
                    gap_interval=self._interval(gap, remove),
                )
            )
        return rows

    def _interval(self, difference: float, condition: Condition) -> Interval:
        margin = Z * FOLD_DEPENDENCE * self._error[condition]
        return difference - margin, difference + margin
