"""How the sites turned connectivity into a model's features, in words."""

from brainib_core.protocol.study import Study
from brainib_server.report.denoising import in_words

_HELD_OUT = {
    "site": "Each held-out site centred and scaled its edges on its own scans, without their labels.",
    "combat": "Each held-out site harmonised its edges by ComBat on its own scans, without their labels.",
    "pooled": "Each held-out site's edges were centred and scaled by the training sites' statistics, not by its own.",
}


def on_adaptation(study: Study) -> str:
    """Say how far a held-out site's features depend on its own scans."""
    if study.evaluate != "loso":
        return ""
    sentences = [_HELD_OUT[study.features.harmonize]] * study.model.standardize
    if study.features.regress:
        subject = "It" if sentences else "Each held-out site"
        sentences.append(f"{subject} regressed out {in_words(study.features.regress)} with its own slopes.")
    return " ".join(sentences)


def on_features(study: Study) -> str:
    """Describe each step after Fisher z, for the methods."""
    features, sentences = study.features, []
    if features.connectivity == "root":
        sentences.append(
            "The model's features were the off-diagonal entries of the matrix square root of each subject's "
            "correlation matrix. Graphs, subgraphs and the edges' effects were taken from Fisher z."
        )
    if features.regress:
        sentences.append(
            f"Each site regressed {in_words(features.regress)} out of each feature by least squares over its own "
            "subjects, held-out ones included, without labels. For training, it left in any covariate that would have "
            "singled out a few subjects."
        )
    return " ".join([*sentences, *[_on_scaling(study)] * study.model.standardize])


def on_baseline(study: Study) -> str:
    """Say what the linear baseline reads, which need not be what the model does."""
    regressed = f", less {in_words(study.features.regress)}," if study.features.regress else ","
    return (
        f"The linear baseline was logistic regression on Fisher z{regressed} centred and scaled within each site, "
        "with a fixed penalty and on the same folds."
    )


def _on_scaling(study: Study) -> str:
    who = "In each fold, each site" if study.in_blocks else "Each site, held-out ones included,"
    whom = "its own training subjects" if study.in_blocks else "its own subjects"
    pooled = "each edge's mean and within-site variance over each model's training subjects"
    return {
        "site": f"{who} centred and scaled each edge over {whom}, without labels.",
        "combat": f"Sites were harmonised by ComBat (Johnson et al., 2007; Fortin et al., 2018), with no labels or "
        f"covariates in its model: {pooled} were pooled from sums. {who} then made the empirical Bayes estimates of "
        f"its location and scale from {whom}.",
        "pooled": f"All sites were centred and scaled alike, by {pooled}. No site's own mean or scale was removed.",
    }[study.features.harmonize]
