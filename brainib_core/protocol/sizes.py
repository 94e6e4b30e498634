"""How large a study's messages get, counting their weights or their vector."""

from collections.abc import Callable, Sequence

import numpy as np

from brainib_core.protocol.inner_folds import validated_together
from brainib_core.protocol.jobs import explaining, in_chunks, ranked, scoring
from brainib_core.protocol.layouts import Layouts
from brainib_core.protocol.requests import (
    REPLY_DTYPE,
    WEIGHTS_DTYPE,
    Compare,
    Evaluate,
    Fit,
    Job,
    Mask,
    Probe,
    Rank,
    Request,
    Stage,
    Survey,
    Train,
    Validate,
    topic,
)
from brainib_core.protocol.study import Study


def largest_messages(study: Study, layouts: Layouts, jobs: Callable[[Stage], list[Job]], site: str) -> dict[str, int]:
    """Return the bytes of the largest request or reply on each topic, at a site. Those not listed are smaller.

    Validations and explanations are not cut into chunks, since each is one sum over all of its jobs.
    """
    found: dict[str, int] = {}

    def add(kind: Request, own: Sequence[Job]) -> None:
        request = kind.model_copy(update={"jobs": tuple(own)})
        asked = len(own) * layouts.job_width(request) * np.dtype(WEIGHTS_DTYPE).itemsize
        found[topic(request)] = max(asked, layouts.reply_length(request) * np.dtype(REPLY_DTYPE).itemsize)

    def add_chunk(kind: Request, own: Sequence[Job]) -> None:
        if own:
            add(kind, in_chunks(own, study, layouts.room(kind))[0])

    for stage, settings in layouts.stages.items():
        add_chunk(Train(study="", stage=stage, round=1), planned := jobs(stage))
        if settings.fits_transforms:
            add_chunk(Fit(study="", stage=stage), planned)
        if study.explains_subjects and (stage == "halves" or (stage == "model" and study.cross_validated)):
            add_chunk(Rank(study="", stage=stage), ranked(planned))
    add_chunk(Evaluate(study=""), scoring(jobs("model"), site))
    if study.selection.enabled:
        add(Validate(study="", round=1, counted=True), validated_together(jobs("selection"))[0])
    if study.explains_subjects:
        kinds = [Compare] + [Mask] * study.uses_gnnexplainer + [Probe] * study.cross_validated
        for request in (Survey(study=""), *(kind(study="", counted=True) for kind in kinds)):
            add(request, explaining(study, jobs("model"), site))
    return found
