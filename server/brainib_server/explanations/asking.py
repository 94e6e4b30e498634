"""Asking the sites for the sums behind the explanations."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from brainib_core.explain.confounds import site_shares
from brainib_core.explain.plan import COVARIATES, top_edges
from brainib_core.protocol.jobs import explaining, in_chunks, ranked
from brainib_core.protocol.layouts import Parts
from brainib_core.protocol.requests import WEIGHTS_DTYPE, Compare, Explaining, Job, Mask, Probe, Rank, Stage, Survey
from brainib_core.protocol.study import Study
from brainib_server.checkpoint import JobState
from brainib_server.evaluation import counted_sites
from brainib_server.explanations.record import Agreement, Explanations, Split, Summary, Values
from brainib_server.explanations.statistics import Probed, agreement, edge_effects
from brainib_server.federation import Federation, Question
from brainib_server.results import Evaluation
from brainib_server.roster import Roster
from brainib_server.rounds import weights_of

Trained = Mapping[Stage, Sequence[JobState]]


def explain(
    federation: Federation, study: Study, roster: Roster, trained: Trained, evaluation: Evaluation
) -> Explanations:
    """Explain each site's subjects by the model that never saw them, if there is one."""
    states = {state.job: state for state in trained["model"]}
    summary = Summary(min_sites=federation.min_sites, counted=counted_sites(study, roster, federation.min_sites))

    def ask(kind: type[Explaining], extra: Mapping[str, bytes] | None = None) -> Parts:
        questions, payloads = {}, dict[tuple[Job, ...], bytes]()
        for site in roster:
            jobs, counted = tuple(explaining(study, list(states), site)), {"counted": site in summary.counted}
            request = kind.model_validate({"study": study.digest(), "jobs": jobs} | ({} if kind is Survey else counted))
            if jobs not in payloads:
                payloads[jobs] = b"".join(weights_of([states[job]]) + (extra or {}).get(job.name, b"") for job in jobs)
            questions[site] = Question(request, payloads[jobs])
        return federation.layouts.unpack(request, federation.total(questions))

    surveyed, everyone = ask(Survey), sum(cohort.subjects for cohort in roster.values())
    effects = {name: surveyed.pop(name) for name in ("complete", "site_means", "site_score", "site_squares")}
    if len(roster) > 1:
        summary.site_shares = site_shares(effects, everyone)
    arrays, covariates = _surveyed(surveyed, everyone), b""
    summary.checks = {name: _checks(arrays[name], arrays, study) for name in ("importance", "mask") if name in arrays}
    summary.checks["importance"]["untrained"] = agreement(arrays["importance"], arrays["untrained"])
    if summary.counted:
        sums, subjects = ask(Compare), sum(roster[site].subjects for site in summary.counted)
        arrays |= edge_effects(sums["effects"])
        *adjusted, summary.tested = map(round, sums["adjusted"].tolist())
        summary.adjusted = dict(zip(COVARIATES, adjusted, strict=True))
        summary.predictors = dict(zip(COVARIATES, map(round, sums["predictors"].tolist()), strict=True))
        covariates = sums["covariates"].astype(WEIGHTS_DTYPE).tobytes()
        if study.uses_gnnexplainer:
            masks = ask(Mask)
            summary.members = masks.pop("members").round().astype(int).tolist()
            summary.kept = float(masks["connection_masks"].sum(axis=(0, 1)).mean() / np.sum(summary.members))
            arrays |= masks
            summary.checks["GNNExplainer mask"] = _checks(masks["connection_masks"].sum(axis=(0, 1)), arrays, study)
        else:
            arrays |= {name: sums[name] / subjects for name in ("subgraphs", "perturbed", "topology")}
            negative, positive = map(agreement, arrays["subgraphs"], arrays["perturbed"], strict=True)
            summary.perturbed_overlap = negative.overlap, positive.overlap
    sizes = [size for site in summary.counted for size in evaluation.groups.get(site, ())]
    if sizes and study.cross_validated:
        rankings = _rankings(federation, study, roster, "model", trained)
        extra = {job.name: ranking.astype(WEIGHTS_DTYPE).tobytes() + covariates for job, ranking in rankings.items()}
        for state in trained.get("baseline", ()):
            extra[state.job.name] += weights_of([state])
        probed = Probed(ask(Probe, extra), sizes)
        names = ["whole", "untrained", "perturbed"]
        names += ["baseline"] * ("baseline" in trained) + ["no_graph"] * (study.model.name in ("brainib", "mgin"))
        if used := [name for name, sites in summary.predictors.items() if sites]:
            names += ["covariates", *used]
        summary.scores = {name: probed.score(name) for name in names}
        summary.fidelity = probed.fidelity(sum(study.edges))
    if "halves" in trained:
        rankings = _rankings(federation, study, roster, "halves", trained)
        summary.splits = _splits(rankings)
        tops = [top_edges(ranking) for job, ranking in rankings.items() if not job.shuffled]
        arrays["repeats"] = np.bincount(np.concatenate(tops), minlength=sum(study.edges)) / len(tops)
    return Explanations(summary, arrays)


def _surveyed(sums: Parts, subjects: int) -> dict[str, Values]:
    observed = sums.pop("observed")
    connectivity = sums.pop("connectivity") / np.where(observed > 0, observed, np.nan)
    return {name: total / subjects for name, total in sums.items()} | {"connectivity": connectivity}


def _checks(values: Values, arrays: Mapping[str, Values], study: Study) -> dict[str, Agreement]:
    order = np.concatenate([np.add(*np.triu_indices(regions, k=1)) / regions for regions in study.regions])
    strength = np.nan_to_num(np.abs(arrays["connectivity"]))
    return {"strength": agreement(values, strength), "order": agreement(values, -order)}


def _rankings(
    federation: Federation, study: Study, roster: Roster, stage: Stage, trained: Trained
) -> dict[Job, Values]:
    """Have each job rank the edges on its own training sites, so that no held-out subject has a say."""
    states, rankings = {state.job: state for state in trained[stage]}, dict[Job, Values]()
    for jobs in in_chunks(ranked(list(states)), study, federation.layouts.room(Rank(study="", stage=stage))):
        request = Rank(study=study.digest(), stage=stage, jobs=tuple(jobs))
        question = Question(request, weights_of([states[job] for job in jobs]))
        rankings |= zip(jobs, federation.total(dict.fromkeys(roster, question)).reshape(len(jobs), -1), strict=True)
    return rankings


def _splits(rankings: Mapping[Job, Values]) -> list[Split]:
    return [
        Split(halves=(a.half, b.half), shuffled=a.shuffled, **agreement(rankings[a], rankings[b]).model_dump())
        for a, b in itertools.batched(rankings, 2, strict=True)
    ]
