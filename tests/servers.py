"""Real `offmap serve` and `redis-server` processes on free loopback ports.

with Service(toy.model, folder=tmp_path) as service:
    service.http.get("/v1/halts")
    service.kill()
    service.start()     # the same port and store
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=30, every=0.02):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(every)
    return value


class Process:
    """A server that can be killed, frozen and started again. Its output is in `log`."""

    def __init__(self, folder, port=None, env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = port or free_port()
        self.env = env or {}
        self.process = None
        self._log = self.folder / f"{type(self).__name__.lower()}-{self.port}.log"

    @property
    def log(self):
        return self._log.read_text()

    def start(self, wait=True):
        with self._log.open("a") as log:
            environment = {**os.environ, **self.env}
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, env=environment, cwd=self.folder)
        return self.wait() if wait else self

    def wait(self):
        def answers():
            assert self.process.poll() is None, self.log
            return self.answers()

        try:
            wait_for(answers, 120)
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def terminate(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(60)

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Redis(Process):
    def __init__(self, folder, port=None, persistent=True):
        super().__init__(folder, port)
        self.persistent = persistent
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def command(self):
        keep = ["--appendonly", "yes" if self.persistent else "no", "--appendfsync", "always", "--save", ""]
        return ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), *keep]

    def answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 5) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith(b"+PONG")
        return False


class Service(Process):
    """`arguments` are those of `offmap serve`. `http` is a client that carries the operator token, if there is one."""

    def __init__(self, *arguments, folder, store=None, port=None, env=None, tls=None):
        super().__init__(folder, port, env)
        self.arguments = [*map(str, arguments), "--store", str(store or self.folder / "halts.db")]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        token = self.env.get("OFFMAP_OPERATOR_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=tls or False)

    def command(self):
        return [sys.executable, "-m", "offmap", "serve", *self.arguments, "--port", str(self.port)]

    def answers(self):
        with suppress(httpx.TransportError):
            return self.http.get("/healthz").is_success
        return False

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()

    def halts(self, agent=None, **query):
        return self.get("/v1/halts", **query, **({"agent": agent} if agent else {}))

    def halt(self, agent, reason="a test"):
        body = {"agent": agent, "by": "tester", "reason": reason}
        return self.http.post("/v1/halts", json=body).raise_for_status().json()

    def clear(self, halt_id):
        body = {"by": "tester", "reason": "a test"}
        return self.http.post(f"/v1/halts/{halt_id}/clear", json=body).raise_for_status().json()

    def metric(self, name, **labels):
        """The sum of the series of this name that have these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def __exit__(self, *_):
        self.kill()
        self.http.close()


def copy_model(source, folder, threshold_times=None):
    """The same weights, so that no graph is exported again: uncalibrated, or with the threshold scaled."""
    from offmap_models.loading.open_model import open_model
    from offmap_models.monitoring.detector import Detector

    def scaled(calibration):
        threshold = calibration.thresholds.threshold * threshold_times
        return replace(calibration, thresholds=replace(calibration.thresholds, threshold=threshold))

    model = open_model(source)
    calibrations = {name: scaled(each) for name, each in model.calibrations.items()} if threshold_times else {}
    copy = model.save(folder, calibrations)
    if not calibrations:
        Detector(copy, "agent")  # Here torch is loaded already.
    return copy.folder
