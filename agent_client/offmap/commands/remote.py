"""What the commands that operate a running service share."""

import functools
import getpass
import json
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from offmap.client.address import DEFAULT_URL, authorization, service_url
from offmap.errors import InputError, OffmapError

if TYPE_CHECKING:
    import httpx

Command = TypeVar("Command", bound=Callable[..., Any])


class Remote:
    def __init__(self, url: str, token: str | None) -> None:
        self._url = service_url(url, "http")
        self._headers = authorization(token)

    def call(self, method: str, path: str, seconds: float = 15, **arguments: Any) -> "httpx.Response":
        import httpx

        try:
            # Not through the system's proxy, as agents' connections are not.
            with httpx.Client(transport=httpx.HTTPTransport(), headers=self._headers, timeout=seconds) as client:
                response = client.request(method, self._url + path, **arguments)
        except httpx.HTTPError as error:
            raise OffmapError(f"no answer from the service at {self._url}: {str(error) or 'timed out'}") from error
        except (httpx.InvalidURL, UnicodeError) as error:
            raise InputError(f"this cannot be sent to {self._url}: {error}") from error
        if not response.headers.get("content-type", "").startswith(("application/json", "application/octet-stream")):
            raise OffmapError(f"{self._url} answered HTTP {response.status_code}, and not as offmap does")
        if not response.is_success:
            raise InputError(plain(response.json().get("detail", f"HTTP {response.status_code}")))
        return response


def remote_command(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --url and --token, and passes a `Remote` as the first argument."""

    @click.option("--url", default=DEFAULT_URL, envvar="OFFMAP_URL", show_envvar=True, help="The service.")
    @click.option("--token", envvar=["OFFMAP_OPERATOR_TOKEN", "OFFMAP_TOKEN"], show_envvar=True, help="Its token.")
    @functools.wraps(command)
    def with_remote(url: str, token: str | None, **arguments: Any) -> None:
        command(Remote(url, token), **arguments)

    return with_remote


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise InputError("this account has no login name: pass --by") from None


def signed(command: Command) -> Command:
    by = click.option("--by", default=_login, show_default="your login", help="Your name.")
    return by(click.option("--reason", required=True, help="Why, for the audit trail.")(command))


as_json = click.option("--json", "as_json", is_flag=True, help="Print the service's answer as JSON.")


def plain(value: object) -> str:
    """Others' text, without the characters that would steer a terminal."""
    return "-" if value is None else "".join(char if char.isprintable() else " " for char in str(value))


def clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def show(answer: Any, as_json: bool, nothing: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Only the last column wraps, so that ids can be copied."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if as_json or not answer:
        click.echo(json.dumps(answer) if as_json else nothing)
        return
    cells = [[Text(plain(value)) for value in row] for row in rows]
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(plain(column)), no_wrap=column != columns[-1], overflow="fold")
    for row in cells:
        table.add_row(*row)
    console = Console()
    unwrapped = console.measure(table, options=console.options.update(width=1 << 14)).maximum
    least = unwrapped - max(row[-1].cell_len for row in cells) + 30
    Console(width=max(console.width, least) if console.is_terminal else unwrapped).print(table)
