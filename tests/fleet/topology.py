"""The deployments of `deploy/`, as processes on loopback."""

import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx

from tests.servers import Process, Redis, Service, wait_for

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
AGENT_TOKEN = "agent-token"
TOKENS = {
    "OFFMAP_AGENT_TOKEN": AGENT_TOKEN,
    "OFFMAP_OPERATOR_TOKEN": "operator-token",
    "OFFMAP_METRICS_TOKEN": "metrics",
}


class DeployedRedis(Redis):
    def command(self):
        # With the signal ignored, a file size limit fails a write as a full disk does.
        quietly = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh"]
        return [*quietly, "redis-server", DEPLOY / "redis.conf", "--bind", "127.0.0.1", "--port", str(self.port)]


class Balancer(Service):
    """HAProxy, which answers as a service does."""

    def __init__(self, replicas, folder):
        super().__init__(folder=folder, env=dict(TOKENS))
        self.env["OFFMAP_BIND"] = f"127.0.0.1:{self.port}"
        self.env |= {f"OFFMAP_REPLICA_{n}": f"127.0.0.1:{each.port}" for n, each in enumerate(replicas, 1)}

    def command(self):
        return ["haproxy", "-db", "-f", DEPLOY / "haproxy.cfg"]

    def sees_every_replica(self):
        for server in (f"{backend}/replica-{n}" for backend in ("ready", "running") for n in (1, 2)):
            if self.log.rfind(f"{server} is DOWN") > self.log.rfind(f"{server} is UP"):
                return False
        return True


class Watcher(Process):
    """Prometheus or Alertmanager."""

    def __init__(self, folder, *command, env=None):
        super().__init__(folder, env=env)
        self.address = f"127.0.0.1:{self.port}"
        self._command = [*map(str, command), f"--web.listen-address={self.address}"]

    def command(self):
        return self._command

    def answers(self):
        with suppress(httpx.TransportError):
            return self.request("/-/ready").is_success
        return False

    def request(self, path, **query):
        return httpx.get(f"http://{self.address}{path}", params=query, timeout=60, trust_env=False)


class Cable:
    """A TCP relay. While it is `cut` bytes vanish, and a connection that has lost some stays mute."""

    def __init__(self, port):
        self.cut = False
        self._port = port
        self._sockets = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                threading.Thread(target=self._relay, args=self._listener.accept()[:1], daemon=True).start()

    def _relay(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
            self._sockets.add(near)
            back = threading.Thread(target=self._pump, args=[far, near], daemon=True)
            back.start()
            self._pump(near, far)
            back.join()
        self._sockets.discard(near)

    def _pump(self, source, sink):
        lossy = False
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if not (lossy := lossy or self.cut):
                    sink.sendall(data)
        _hang_up(source, sink)

    def reset(self):
        _hang_up(*self._sockets.copy())

    def close(self):
        _hang_up(self._listener, *self._sockets.copy())


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def is_ready(replica):
    with suppress(httpx.TransportError):
        return replica.http.get("/readyz").is_success
    return False


@contextmanager
def single(model, folder):
    """One service with SQLite."""
    with Service(model, folder=folder, env=TOKENS) as service:
        yield SimpleNamespace(front=service, replicas=[service], redis=None, store=str(folder / "halts.db"))


@contextmanager
def cluster(model, folder, *flags):
    """HAProxy, two replicas and Redis."""
    with ExitStack() as stack:
        redis = stack.enter_context(DeployedRedis(folder))
        replicas = [Service(model, *flags, folder=folder, store=redis.url, env=TOKENS) for _ in range(2)]
        for replica in replicas:
            stack.push(replica).start(wait=False)
        front = stack.enter_context(Balancer([replica.wait() for replica in replicas], folder))
        wait_for(front.sees_every_replica)
        yield SimpleNamespace(front=front, replicas=replicas, redis=redis, store=redis.url)
