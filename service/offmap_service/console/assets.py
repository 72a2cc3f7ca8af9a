"""The console's files, the page that loads them, and the policy under which a browser runs them."""

import base64
import hashlib
import json
from pathlib import Path

_STATIC = Path(__file__).parent / "static"

MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*") if path.suffix in MEDIA_TYPES}
STYLESHEETS = (
    "vendor/uPlot.min.css",
    *(f"styles/{name}.css" for name in ("base", "controls", "lists", "scene", "narrow")),
)
UPLOT = "vendor/uPlot.iife.min.js"


def read(name: str) -> str:
    return (_STATIC / name).read_text("utf-8")


def content_security_policy(**sources: str) -> str:
    """Allows nothing but `sources`. Trusted types make the browser refuse any script's attempt to write markup."""
    allowed = [f"{kind}-src {source}" for kind, source in sources.items()]
    fixed = ["base-uri 'none'", "form-action 'none'", "require-trusted-types-for 'script'"]
    return "; ".join(["default-src 'none'", *allowed, *fixed])


# Modules import each other as "lib/dom.js", so that the report can map the same names to data: URLs.
_IMPORT_MAP = json.dumps(
    {"imports": {f"{folder}/": f"./console/static/{folder}/" for folder in ("lib", "evidence", "live", "pages")}}
)
_IMPORT_MAP_HASH = base64.b64encode(hashlib.sha256(_IMPORT_MAP.encode()).digest()).decode()
_LINKS = "\n".join(f'<link rel="stylesheet" href="console/static/{name}">' for name in STYLESHEETS)

PAGE_POLICY = content_security_policy(
    script=f"'self' 'sha256-{_IMPORT_MAP_HASH}'", style="'self'", connect="'self'", img="'self' data:"
)
PAGE = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>offmap</title>
<link rel="icon" href="console/static/icon.svg">
{_LINKS}
<script type="importmap">{_IMPORT_MAP}</script>
<script defer src="console/static/{UPLOT}"></script>
<script type="module" src="console/static/live/main.js"></script>
<noscript>The console needs JavaScript. Without it, use <code>offmap halts</code>.</noscript>
</html>
"""
