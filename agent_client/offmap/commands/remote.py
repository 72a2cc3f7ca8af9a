"""What the commands that operate a running service share."""

import functools
import getpass
import json
import shutil
import ssl
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import click

from offmap.client.address import DEFAULT_URL, authorization, service_url
from offmap.errors import InputError, OffmapError

if TYPE_CHECKING:
    import httpx

Command = TypeVar("Command", bound=Callable[..., Any])


class NotFound(InputError):
    """The service has no such thing."""


@dataclass(frozen=True)
class Remote:
    """A running service."""

    url: str
    client: "httpx.Client"

    def call(self, method: str, path: str, seconds: float = 15, **arguments: Any) -> "httpx.Response":
        import httpx

        try:
            response = self.client.request(method, self.url + path, timeout=seconds, **arguments)
        except httpx.HTTPError as error:
            raise OffmapError(f"no answer from the service at {self.url}: {str(error) or 'timed out'}") from error
        except (httpx.InvalidURL, UnicodeError) as error:
            raise InputError(f"this cannot be sent to {self.url}: {error}") from error
        if not response.headers.get("content-type", "").startswith(("application/json", "application/octet-stream")):
            raise OffmapError(f"{self.url} answered HTTP {response.status_code}, and not as offmap does")
        if not response.is_success:
            raise (NotFound if response.status_code == 404 else InputError)(
                plain(response.json().get("detail", f"HTTP {response.status_code}"))
            )
        return response


def remote_command(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --url and --token, and passes a `Remote` as the first argument."""

    @click.option("--url", default=DEFAULT_URL, envvar="OFFMAP_URL", show_envvar=True, help="The service.")
    @click.option("--token", envvar=["OFFMAP_OPERATOR_TOKEN", "OFFMAP_TOKEN"], show_envvar=True, help="Its token.")
    @functools.wraps(command)
    def with_remote(url: str, token: str | None, **arguments: Any) -> None:
        import httpx

        url, headers = service_url(url, "http"), authorization(token)
        # As agents connect: without the system's proxy, and with the system's authorities, not certifi's.
        verify = url.startswith("https") and ssl.create_default_context()
        with httpx.Client(transport=httpx.HTTPTransport(verify=verify), headers=headers) as client:
            command(Remote(url, client), **arguments)

    return with_remote


def escaped(name: str) -> str:
    return quote(name, safe="", errors="replace")


def login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise InputError("this account has no login name: pass --by") from None


def signed(command: Command) -> Command:
    by = click.option("--by", default=login, show_default="your login", help="Your name.")
    return by(click.option("--reason", required=True, help="Why, for the audit trail.")(command))


as_json = click.option("--json", "as_json", is_flag=True, help="Print the service's answer as JSON.")


def plain(value: object) -> str:
    """Others' text, without the characters that would steer a terminal."""
    text = "-" if value is None else str(value)
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def show(answer: Any, as_json: bool, nothing: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Only the last column wraps, so that ids can be copied. rich's tables take minutes for a fleet's halts."""
    from rich.cells import cell_len

    if as_json or not answer:
        click.echo(json.dumps(answer) if as_json else nothing)
        return
    table = [[plain(value) for value in row] for row in (columns, *rows)]
    widths = [max(cell_len(row[column]) for row in table) + 2 for column in range(len(columns) - 1)]
    room = max(30, shutil.get_terminal_size().columns - sum(widths)) if sys.stdout.isatty() else sys.maxsize
    lines = []
    for *cells, last in table:
        start = "".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        lines.append(start + f"\n{' ' * sum(widths)}".join(textwrap.wrap(last, room) if len(last) > room else [last]))
    click.echo("\n".join(lines))
