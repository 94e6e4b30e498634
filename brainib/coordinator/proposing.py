"""From the coordinator's options to the proposal that sites approve."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from brainib.configuration import Configuration, Reading
from brainib.region_tables import Paths, view_regions, with_cerebellum
from brainib_client.table import value_key
from brainib_core.connectome.regions import ATLASES, atlas_name, region_table
from brainib_core.documents import MAX_DOCUMENT_BYTES, validate
from brainib_core.errors import BrainibError
from brainib_core.models.registry import state_size
from brainib_core.protocol.identity import Card
from brainib_core.protocol.layouts import Layouts
from brainib_core.protocol.proposal import MIN_SITES, Proposal
from brainib_core.protocol.requests import MAX_MESSAGE_BYTES
from brainib_core.protocol.sizes import largest_messages
from brainib_core.protocol.study import Study, View


def complete_study(
    configuration: Configuration,
    positive: str | None,
    negative: str | None,
    atlas: str | None,
    regions: int | Sequence[int],
    region_table: Paths = (),
) -> Study:
    """Add the classes and the views, which a simulation would find in the data."""
    data, label = configuration.data, configuration.label
    names = [label.positive, label.negative] if label else data.classes_of(data.label or "")
    if len(names) > 1:  # Naming one class of a known pair leaves the other.
        names = names[:2]
        positive = positive or next(name for name in names if value_key(name) != value_key(negative or ""))
        negative = negative or next(name for name in reversed(names) if value_key(name) != value_key(positive))
    if not (positive and negative) or value_key(positive) == value_key(negative):
        raise BrainibError(
            "Name the two classes, as in --positive autism --negative control. "
            "A study file has them under [label]. Sites map their codes."
        )
    views = _views(configuration, atlas, [regions] if isinstance(regions, int) else regions)
    given: dict[str, Any] = {"label": {"positive": positive.strip(), "negative": negative.strip()}, "views": views}
    study = validate(Study, configuration.recipe | given)
    return with_cerebellum(study, view_regions(study, region_table))


def propose(
    study: Study, roster: Sequence[Card], begun: Sequence[Proposal], *, keep_seed: bool, min_sites: int = MIN_SITES
) -> Proposal:
    """Return a new run. Unless ``keep_seed``, the seed moves on from any that has been used with other sites."""
    if not roster:
        raise BrainibError("The study has no site. Run `brainib coordinator enroll` with each site's card.")
    try:
        proposal = Proposal(study=study, roster=tuple(sorted(roster, key=lambda card: card.name)), min_sites=min_sites)
    except ValidationError as error:
        raise BrainibError(f"This cannot run: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
    while any(proposal.repeats_rounds_of(other) for other in begun):
        if keep_seed:
            raise BrainibError(
                f"An earlier run began from seed {study.seed} with other sites, and the difference between the two "
                "would show one site's update. Choose another seed, or give none."
            )
        study = study.model_copy(update={"seed": (study.seed + 1) % 2**63})
        proposal = proposal.model_copy(update={"study": study})
    largest = _largest_message(proposal)
    if largest > MAX_MESSAGE_BYTES - 3 * MAX_DOCUMENT_BYTES:
        raise BrainibError(
            f"A message would take {largest / 1e6:.0f} MB, and the limit is about {MAX_MESSAGE_BYTES / 1e6:.0f} MB. "
            "Lower protocol.chunk_megabytes, choose a smaller model, or add --no-explain."
        )
    return proposal


def _largest_message(proposal: Proposal) -> int:
    study = proposal.study
    layouts = Layouts(study, state_size(study.model, study.regions, study.extras))
    return max(largest_messages(study, layouts, proposal.jobs, proposal.sites[0]).values())


def _views(configuration: Configuration, atlas: str | None, regions: Sequence[int]) -> tuple[View, ...]:
    views = configuration.views
    if atlas or regions or not views:
        data = validate(Reading, {"atlas": atlas}) if atlas else configuration.data
        count = len(regions) or len(data.atlases)
        # A preset's atlas yields to --regions, and the coordinator knows any other atlas only by its size.
        known = ATLASES if atlas or not (regions and data.preset) else ()
        atlases = [name if name in known else None for name in data.atlas_for_each(count)]
        if not (regions or all(atlases)):
            raise BrainibError("Say which regions the sites have: --atlas aal116 or power264, or --regions N.")
        counts = regions or [len(region_table(name or "")) for name in atlases]
        given = ({"name": f"view-{at + 1}", "regions": counts[at], "atlas": atlases[at]} for at in range(count))
        views = tuple(validate(View, view) for view in given)
    for view in views:
        if view.atlas and view.regions != (size := len(region_table(view.atlas))):
            raise BrainibError(f"The atlas {view.atlas} has {size} regions, not {view.regions}. Correct either.")
    return tuple(view.model_copy(update={"atlas": view.atlas and atlas_name(view.atlas)}) for view in views)
