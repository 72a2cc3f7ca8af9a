"""Where a service is, and how a client proves who it is."""

import os
from urllib.parse import urlsplit

from offmap.errors import InputError

DEFAULT_URL = "http://127.0.0.1:8470"


def service_url(url: str, scheme: str) -> str:
    """`url` with the scheme "http" or "ws", or its TLS form, and no trailing slash."""
    try:
        parts = urlsplit(str(url))
        valid = parts.scheme in ("http", "https", "ws", "wss") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment or "@" in parts.netloc:
        raise InputError("the service's address must look like http://host:8470 or https://host")
    secure = "s" if parts.scheme in ("https", "wss") else ""
    return f"{scheme}{secure}://{parts.netloc}{parts.path.rstrip('/')}"


def service_identity(url: str) -> str:
    """The same text for the usual spellings of one address."""
    parts = urlsplit(service_url(url, "http"))
    host = "localhost" if parts.hostname in ("127.0.0.1", "::1") else parts.hostname
    return f"{host}:{parts.port or {'http': 80, 'https': 443}[parts.scheme]}{parts.path}"


def authorization(token: str | None) -> dict[str, str]:
    token = (token or os.environ.get("OFFMAP_TOKEN", "")).strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError("a token must be printable ASCII")
    return {"Authorization": f"Bearer {token}"} if token else {}
