"""Runs the service in this process, until a signal."""

import asyncio
import errno
import gc
import logging
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Sequence
from types import FrameType

import uvicorn
from prometheus_client import disable_created_metrics

from offmap.errors import InputError
from offmap_models.monitoring.detector import Detector
from offmap_service.replica.service import Service
from offmap_service.server.app import create_app
from offmap_service.server.header_limit import LimitedHeaders
from offmap_service.settings import Settings

log = logging.getLogger("offmap")

_PING_SECONDS = 10.0


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, url: str) -> None:
        super().__init__(config)
        self._service = service
        self._url = url
        self._drain = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's, this does not raise the signal again: a drained service exits with 0.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit, self._drain = True, sig == signal.SIGTERM

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._service.running():
            await super().serve(sockets)

    async def main_loop(self) -> None:
        models, store = ", ".join(self._service.served_models.served), self._service.store_sync.store.name
        log.info("serving %s at %s, with halts in %s", models, self._url, store)
        await super().main_loop()
        draining = asyncio.create_task(self._service.drain())
        while self._drain and not draining.done():
            await asyncio.wait([draining], timeout=0.1)
        draining.cancel()
        self._service.stop_listeners()


def serve(models: Sequence[str], settings: Settings, make_detector: Callable[..., Detector] = Detector) -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    _check_tls(settings)
    _allow_sockets(settings.max_agents)
    with _bind(settings.host, settings.port) as listener:
        service = Service(models, settings, make_detector)
        config = uvicorn.Config(
            create_app(service),
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            http=LimitedHeaders,
            ws="websockets-sansio",
            ws_max_size=settings.max_message,
            ws_per_message_deflate=False,
            ws_ping_interval=_PING_SECONDS,
            ws_ping_timeout=_PING_SECONDS,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=3,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"{'https' if settings.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"
        # Otherwise each full collection walks all that the imports made, while every agent waits.
        gc.freeze()
        # An image in JSON is thousands of lists, which are freed without the collector's help.
        gc.set_threshold(20_000)
        _Server(config, service, url).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Before the models load, so that a taken port is reported at once. Nothing connects until it listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"port {port} is already in use on {host}: choose another with --port") from error
        raise InputError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    return listener


def _allow_sockets(agents: int) -> None:
    """The usual soft limit of 1,024 open files would turn agents away without a word."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * agents if hard == resource.RLIM_INFINITY else min(2 * agents, hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _check_tls(settings: Settings) -> None:
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, "")
        except ssl.SSLError as error:
            raise InputError(f"{settings.tls_cert} and its key are not a matching, unencrypted PEM pair") from error
