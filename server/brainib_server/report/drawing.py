"""What all figures share: their style, and their form as SVG."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

INK, GREY, PALE = "#1d2733", "#6b7683", "#dfe4ea"
POSITIVE, NEGATIVE = "#c8441e", "#1f6fb2"

_MAX_LABEL = 28
_STYLE = {
    "svg.fonttype": "none",  # Text stays text, which a journal's artist can edit.
    "svg.hashsalt": "brainib",
    "text.parse_math": False,  # A dollar sign in a user's name is no formula.
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextmanager
def house_style() -> Iterator[None]:
    """Draw with the same result whatever the user's own matplotlib settings are."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # Browsers do.
        yield


def label(name: str) -> str:
    """Make a user's name fit a figure."""
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    return text if len(text) <= _MAX_LABEL else f"{text[: _MAX_LABEL - 9]}\N{HORIZONTAL ELLIPSIS}{text[-8:]}"


def as_svg(figure: Figure, name: str) -> str:
    """Return the figure as an SVG element, with IDs that no other figure on the page has."""
    text = io.StringIO()
    canvas = FigureCanvasSVG(figure)  # savefig would draw everything twice.
    canvas.print_svg(text, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    svg = text.getvalue()

    def within_tag(tag: re.Match[str]) -> str:
        short = re.sub(r"(?<=\d\.\d\d)\d+(?= )", "", tag[0]) if tag[0].startswith("<path") else tag[0]
        return re.sub(r'(?<=\sid=")|(?<=url\(#)|(?<=href="#)', f"{name}-", short)

    return re.sub(r"<[^>]+>", within_tag, svg[svg.index("<svg") :])
