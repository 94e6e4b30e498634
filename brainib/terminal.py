"""Keeping text from users' files from acting on a terminal."""


def printable(text: str) -> str:
    """Replace escape and other control characters, keeping line breaks."""
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in text)
