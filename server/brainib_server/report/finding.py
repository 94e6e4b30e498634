"""The finding in plain words. The terminal and the report say the same."""

from statistics import fmean, stdev
from typing import NamedTuple

from brainib_core.errors import listed
from brainib_core.protocol.study import Study
from brainib_server.explanations.record import Agreement, Score, Summary
from brainib_server.report.denoising import in_words
from brainib_server.results import RunResults

HEADLINE_SHARE = 0.05
"""The size of subgraph on which the verdict on fidelity rests. It is fixed, so that nobody picks the best of three."""
MORE_SIGNAL = "It takes more subjects, a larger --epsilon, or --noise shared."
_REPEATS = 0.5
_LOPSIDED = 0.25
_COLLAPSED = 0.001


class Finding(NamedTuple):
    """``signal`` is None where the run cannot tell."""

    signal: bool | None
    headline: str
    detail: str


def finding(results: RunResults) -> Finding:
    """Rest the verdict on the within-site AUC, which differences between sites cannot raise."""
    overall, classes = results.overall, f"{results.label.positive} from {results.label.negative}"
    if results.evaluate == "none":
        protocol = "holdout" if results.privacy else "loso or kfold"
        detail = f"Nobody was held out, so this run cannot say how well the model works. Use --evaluate {protocol}."
        return Finding(None, "The model was trained, but not tested.", detail)
    if results.privacy:
        return _through_noise(results, classes)
    if (auc := overall.within_site_auc) is None:
        detail = (
            "No site has reportable figures for both classes. A comparison across sites could reflect their scanners "
            "as easily as their subjects."
        )
        return Finding(None, "There is no evidence of a signal: this cohort cannot show one.", detail)
    low, high = overall.confidence_intervals["within_site_auc"]
    luck = overall.within_site_auc_by_chance or 0.5
    unseen = "At sites" if results.evaluate == "loso" else "In subjects"
    detail = f"{unseen} that the model never saw, the within-site AUC is {auc:.3f} (95% CI {low:.3f} to {high:.3f}). "
    detail += (
        f"Chance is 0.5, and luck alone can reach {luck:.3f} in a cohort like this." if luck > 0.5 else "Chance is 0.5."
    )
    if low > 0.5 and auc > luck:
        return Finding(True, f"The model tells {classes} better than chance.", detail)
    return Finding(False, f"There is no evidence of a signal that tells {classes}.", detail)


def _through_noise(results: RunResults, classes: str) -> Finding:
    """A private study has the overall AUC only."""
    if not (limits := results.overall.confidence_intervals.get("auc")):
        detail = f"{results.overall.note} {MORE_SIGNAL}"
        return Finding(None, "There is no evidence of a signal: the noise hides any.", detail)
    detail = (
        f"In subjects that the model never saw, the AUC is {results.overall.auc:.3f} (95% CI {limits[0]:.3f} to "
        f"{limits[1]:.3f}). Chance is 0.5."
    )
    if len(results.sites) > 1:
        detail += " It also compares subjects across sites, so sites that differ in their mix of classes can raise it."
    if limits[0] > 0.5:
        return Finding(True, f"The model tells {classes} better than chance.", detail)
    return Finding(False, f"There is no evidence of a signal that tells {classes}.", detail)


def on_folds(study: Study, results: RunResults) -> list[str]:
    """Describe a k-fold or holdout evaluation, with the spread of its folds."""
    if not study.in_blocks or study.privacy:
        return []
    count, repeats = study.folds.count, study.folds.repeats
    kind = (
        f"Stratified {count}-fold"
        if study.evaluate == "kfold"
        else f"Holdout of 1/{count} to test and 1/{count} to validate"
    )
    again = f", {repeats} times: counts and figures are those of one repeat, on average" if repeats > 1 else ""
    lines = [f"{kind}{again}."]
    if empty := sum(not fold.n for fold in results.folds.values()):
        lines.append(
            f"{empty} of the {len(results.folds)} folds held nobody out, because subjects move in blocks of "
            f"{study.min_group} of one class. Fewer --folds would save their time."
        )
    for title, folds in (("Over the folds", results.folds), ("On the validation parts", results.validation)):
        figures = {"accuracy": "accuracy", "f1": "F1", "auc": "AUC"}
        values = {name: [v for fold in folds.values() if (v := getattr(fold, name)) is not None] for name in figures}
        parts = [
            f"{figures[name]} {fmean(own):.3f}" + (f" (SD {stdev(own):.3f})" if len(own) > 1 else "")
            for name, own in values.items()
            if own
        ]
        lines += [f"{title}: {', '.join(parts)}."] if parts else []
    return lines


def on_lopsided_sites(study: Study, results: RunResults) -> str:
    """Name the sites whose own mix of classes is taken for a scanner's effect, and removed."""
    overall = results.overall
    if not (study.model.standardize and study.features.harmonize != "pooled" and overall.n and overall.positives):
        return ""
    shares = {site: own.positives / own.n for site, own in results.sites.items() if own.n and own.positives is not None}
    if not (
        sites := [site for site, share in shares.items() if abs(share - overall.positives / overall.n) > _LOPSIDED]
    ):
        return ""
    return (
        f"The mix of classes at {listed(sites, 10)} is far from the study's, and centring a site removes that too. It "
        "distorts the accuracy there and the overall AUC, but not the within-site AUC. Compare with --harmonize pooled."
    )


def against_baseline(summary: Summary) -> str:
    """Say how the model compares with logistic regression."""
    return _against(linear, "the linear baseline") if (linear := summary.scores.get("baseline")) else ""


def against_covariates(summary: Summary) -> str:
    """Say how it compares with the covariates that the sites could use."""
    used = in_words([name for name, sites in summary.predictors.items() if sites])
    return _against(score, f"{used} alone") if (score := summary.scores.get("covariates")) else ""


def on_confounding(results: RunResults, summary: Summary) -> str:
    """Warn if the model has a signal that the covariates alone could match."""
    if finding(results).signal and (score := summary.scores.get("covariates")) and score.change_interval[1] >= 0:
        return f"{against_covariates(summary)} Its signal may come from the covariates."
    return ""


def _against(other: Score, name: str) -> str:
    high, low = (-end for end in other.change_interval)
    verdict = "better than" if low > 0 else "worse than" if high < 0 else "not measurably different from"
    return (
        f"The model is {verdict} {name}, whose AUC is {other.auc:.3f} (difference {-other.change:+.3f}, 95% CI "
        f"{low:+.3f} to {high:+.3f})."
    )


def on_fidelity(summary: Summary) -> str:
    """Say whether the model depends on its top edges."""
    for row in (row for row in summary.fidelity if row.share == HEADLINE_SHARE):
        low, high = row.gap_interval
        verdict = "The model depends on its top edges" if low > 0 else "Fidelity shows no gap"
        return (
            f"{verdict}: without the top {row.share:.0%} the AUC is {row.remove_auc:.3f}, against {row.random_auc:.3f} "
            f"without as many random ones (gap {row.gap:+.3f}, 95% CI {low:+.3f} to {high:+.3f})."
        )
    return ""


def follows(agreement: Agreement) -> bool:
    """Say whether a ranking is constant, or so like what it must not follow that it explains nothing."""
    return agreement.correlation is None or abs(agreement.correlation) > 0.5


def cautions(summary: Summary) -> list[str]:
    """Say where the checks speak against the explanation."""
    found = [
        f"The {ranking} fails a check: it is constant, or follows edge strength, region order or a random model. "
        "It is no explanation."
        for ranking, checks in summary.checks.items()
        if any(map(follows, checks.values()))
    ]
    if summary.kept is not None and summary.kept < _COLLAPSED:
        found.append(
            "GNNExplainer's masks fell to nearly 0, so their ranking is no explanation. Lower "
            "explain.gnnexplainer.feature_size."
        )
    if summary.splits and fmean(split.overlap for split in summary.splits if not split.shuffled) < _REPEATS:
        found.append("Most of the top edges change with the sites. Rest a claim only on those that repeat.")
    return found
