"""``python -m brainib``."""

from brainib.cli import main

main()
