"""The error that users see."""

from collections.abc import Iterable


class BrainibError(Exception):
    """A problem that the user can fix. The message gives the cause and the next step."""


def listed(items: Iterable[object], most: int = 12) -> str:
    """Join items for a message, shortening a long list."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
