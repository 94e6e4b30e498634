"""Network addresses as users type them."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

DEFAULT_PORT = 8443


def split_address(address: str, default_port: int | None = None) -> tuple[str, int]:
    """Return the host and port of ``host:port``, ``[::1]:port`` or ``https://host:port/``."""
    problem = f"{address!r} is no address. Write HOST:PORT, such as fed.example.org:{DEFAULT_PORT}"
    try:
        url = urlsplit(address.strip() if "://" in address else f"https://{address.strip()}")
        host, port = (url.hostname or "").encode("idna").decode(), url.port
    except ValueError:
        raise ValueError(problem) from None
    if url.scheme != "https":
        raise ValueError(f"{address!r} is not https, and there is no plaintext mode")
    if port is None:
        port = 443 if "://" in address else default_port
    if not port or not re.fullmatch(r"[a-z0-9._:-]{1,253}", host) or url.path.strip("/") or "@" in url.netloc:
        raise ValueError(problem)
    return host, port


def join_address(host: str, port: int) -> str:
    """Undo ``split_address``."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


Address = Annotated[str, AfterValidator(lambda text: join_address(*split_address(text, DEFAULT_PORT)))]
