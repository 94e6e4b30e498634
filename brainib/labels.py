"""From the flags and the values in a table to each site's label codes and the classes' names."""

from collections.abc import Iterable, Mapping, Sequence

from brainib.configuration import ClassCodes, DataSettings
from brainib_client.cohort import LabelCodes
from brainib_client.participants import Participant
from brainib_client.table import is_missing, value_key
from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.study import Label

# Values that can only mean the negative class, so that two-valued columns need no --positive.
_NEGATIVE = {"0", "false", "no", "control", "controls", "healthy", "hc", "td", "negative"}


def resolve_labels(
    sites: Mapping[str, Sequence[Participant]], column: str, data: DataSettings
) -> tuple[dict[str, LabelCodes], Label]:
    """Return each site's codes, checked against its values, and names for the two classes."""
    names = data.names_of_codes(column)
    by_key = {value_key(site): site for site in sites}
    if unknown := [site for site in data.site_codes if value_key(site) not in by_key]:
        raise BrainibError(f"data.site_codes names {listed(unknown)}, but the sites are {listed(sites)}.")
    own = {by_key[value_key(site)]: codes for site, codes in data.site_codes.items()}

    def resolve(given: ClassCodes, members: Iterable[str]) -> LabelCodes:
        values = [person.covariates[column] for site in members for person in sites[site]]
        codes = _complete(column, given, values, names)
        codes.check(values)
        return codes

    common = resolve(data, sites.keys() - own.keys()) if sites.keys() - own.keys() else None
    codes = {site: common if common and site not in own else resolve(own[site], [site]) for site in sites}
    model = common or next(iter(codes.values()))
    positive, negative = (
        " or ".join(names.get(code, code) for code in sorted(side)) for side in (model.positive, model.negative)
    )
    return codes, Label(positive=positive, negative=negative)


def _complete(column: str, given: ClassCodes, values: list[str | None], names: dict[str, str]) -> LabelCodes:
    """Fill in a class that was not given, where only one reading is possible."""
    by_name = {value_key(name): code for code, name in names.items()}
    positive, negative, ignored = (
        frozenset(by_name.get(value_key(code), value_key(code)) for code in codes)
        for codes in (given.positive, given.negative, given.ignore)
    )
    present = {value_key(value) for value in values if value is not None and not is_missing(value)} - ignored
    if not positive and not negative:
        if names:
            positive, negative = frozenset(list(names)[:1]), frozenset(list(names)[1:])
        elif len(present) == 2 and len(present & _NEGATIVE) == 1:
            negative = frozenset(present & _NEGATIVE)
        else:
            raise BrainibError(
                f"The column {column} holds {listed(sorted(present)) or 'no values'}. Say which value is the "
                "positive class with --positive, or choose another column with --label."
            )
    if len(rest := frozenset(present - positive - negative)) == 1:
        positive, negative = positive or rest, negative or rest
    return LabelCodes(column, positive, negative, ignored)
