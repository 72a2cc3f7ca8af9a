"""Tokens, TLS, Host and Origin, limits, and settings that are refused."""

import shutil
import socket
import ssl
import subprocess
import sys

import httpx
import numpy as np
import pytest
import trustme
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import offmap
from offmap.protocol import messages
from offmap_service.settings import Settings
from tests.agents import PATIENT, episode, feed, post_step
from tests.servers import Service, copy_model, wait_for

TOKENS = {"OFFMAP_AGENT_TOKEN": "agent-s3cret", "OFFMAP_OPERATOR_TOKEN": "operator-s3cret"}
TOKENS["OFFMAP_METRICS_TOKEN"] = "metrics-s3cret"
WHY = {"by": "ana", "reason": "a test"}


@pytest.fixture(scope="module")
def guarded(toy, tmp_path_factory):
    """With TLS, tokens, two models and room for two agents."""
    folder, authority = tmp_path_factory.mktemp("guarded"), trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    flags = ["--tls-cert", "server.pem", "--forbid-agent-shadow", "--max-agents", 2, "--max-message-mb", 0.1]
    models, tls = (
        [toy.model, copy_model(toy.model, folder / "raw")],
        ssl.create_default_context(cafile=folder / "ca.pem"),
    )
    with Service(*models, *flags, folder=folder, env=TOKENS, tls=tls) as service:
        service.tls = tls
        yield service
        assert "s3cret" not in service.log and "Traceback" not in service.log


@pytest.fixture
def join(guarded, agent, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(guarded.folder / "ca.pem"))
    monkeypatch.setenv("OFFMAP_TOKEN", "agent-s3cret")
    yield lambda **options: offmap.connect(guarded.url, **{"agent": agent, "model": "toy", **PATIENT, **options})
    wait_for(lambda: not any(each["here"] for each in guarded.get("/v1/agents")))


def test_every_route_but_the_probes_needs_its_token(guarded):
    for_agents = {"/v1/agents/{agent}/steps", "/v1/halts/{id}", "/v1/halts/{id}/confirm", "/v1/models"}
    with httpx.Client(base_url=guarded.url, verify=guarded.tls, trust_env=False, timeout=30) as http:
        for path, methods in http.get("/openapi.json").json()["paths"].items():
            for method in methods if path.startswith("/v1") else ():
                missing, wrong, agent = (
                    http.request(method, path, json={}, headers=[("Authorization", token)] if token else []).status_code
                    for token in (None, "Bearer é".encode(), "Bearer agent-s3cret")
                )
                assert (missing, wrong, agent == 403) == (401, 401, path not in for_agents), (method, path)
        assert all(http.get(path).is_success for path in ("/healthz", "/readyz"))
        for token, status in [("none", 401), ("agent-s3cret", 403), ("metrics-s3cret", 200), ("operator-s3cret", 200)]:
            assert http.get("/metrics", headers={"Authorization": f"Bearer {token}"}).status_code == status
        assert http.get("/v1/halts", headers={"Authorization": "Bearer metrics-s3cret"}).status_code == 401


def test_the_agent_token_learns_no_other_agents_name(guarded, agent):
    own, fleet = guarded.halt(agent)["id"], guarded.halt("*")["id"]
    seen = guarded.http.get(f"/v1/halts/{fleet}", headers={"Authorization": "Bearer agent-s3cret"})
    assert seen.json()["active"] and agent not in seen.text and agent in guarded.http.get(f"/v1/halts/{fleet}").text
    guarded.clear(own), guarded.clear(fleet)


def test_an_agent_needs_a_trusted_service_its_token_a_model_and_no_shadow(guarded, join, monkeypatch):
    for options, said in [
        ({"token": "x"}, "token is wrong"),
        ({"model": None}, "toy, raw"),
        ({"shadow": True}, "shadow"),
    ]:
        with pytest.raises(offmap.InputError, match=said):
            join(**options)
    assert post_step(guarded, "http", None, np.zeros(3), model="toy", shadow=True).status_code == 403
    with join() as monitor:
        assert feed(monitor, episode(1, broken_at=1))[-1].halted
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(offmap.InputError, match="not trusted"):
        join()


def test_the_command_uses_the_operator_token(guarded, join, cli):
    refused = cli("halts", "list", "--url", guarded.url)
    assert refused.status == 2 and "needs the operator token" in refused.err
    assert cli("halts", "list", "--url", guarded.url, "--token", "operator-s3cret").status == 0


def test_an_uncalibrated_model_admits_agents_only_in_shadow_and_takes_their_own_h(guarded, join, agent):
    def shadow(seconds):
        guarded.http.post("/v1/shadows", json={"scope": "agent", "name": agent, "seconds": seconds, **WHY})

    with pytest.raises(offmap.InputError, match="not calibrated"):
        join(model="raw")
    assert post_step(guarded, "http", None, np.zeros(3), model="raw").status_code == 409
    shadow(600)
    with join(model="raw") as monitor:
        verdict = feed(monitor, episode(1, broken_at=1))[-1]
        assert verdict.kl is not None and not verdict.halted and verdict.threshold is None
        kls = [
            monitor.reset(np.ones(3), h=np.zeros(16)) and monitor.step(0, np.ones(3), h=np.full(16, h)).kl
            for h in (0, 1)
        ]
        assert kls[0] != kls[1]
        shadow(0)
        assert "not calibrated" in monitor.step(0, np.ones(3), h=np.zeros(16)).reason
    assert "NOT CALIBRATED" in guarded.log
    assert "not calibrated" in guarded.get("/v1/models")[1]["warning"]


def test_limits_on_agents_and_messages(guarded, join):
    with join(agent="one"), join(agent="two"):
        full = post_step(guarded, "three", None, np.zeros(3), model="toy")
        assert full.status_code == 503 and "--max-agents" in full.json()["detail"]
    headers = {"Authorization": "Bearer agent-s3cret"}
    uri = f"ws{guarded.url[4:]}/v1/agents/big/stream"
    with connect(uri, ssl=guarded.tls, additional_headers=headers, proxy=None) as stream:
        stream.send(messages.encode(messages.Hello(messages.VERSION, "test", "toy")))
        stream.recv(30)
        with pytest.raises(ConnectionClosed):
            stream.send(bytes(110_000))
            stream.recv(30)


def test_requests_past_a_limit_get_one_line_of_json(service):
    json_type = {"Content-Type": "application/json"}
    for request, status, said in [
        ({"content": b" " * 300_000}, 413, "at most 262144 bytes"),
        ({"content": iter([b" " * 100_000] * 3)}, 413, "at most 262144 bytes"),
        ({"content": b"[" * 100_000 + b"]" * 100_000}, 400, "parsing the body"),
        ({"content": b'{"agent": "a", "reason": "b", "by": ' + b"[" * 900 + b"]" * 900 + b"}"}, 422, "by"),
        ({"headers": {"X-Filler": "x" * 66_000}}, 431, "at most 65536 bytes"),
    ]:
        answer = service.http.post("/v1/halts", **{"headers": json_type} | request)
        assert answer.status_code == status and said in answer.json()["detail"]
    assert all(service.http.get("/healthz", headers={"X-Filler": "x" * 60_000}).is_success for _ in range(3))


def test_the_command_trusts_the_systems_authorities(guarded, cli, monkeypatch):
    arguments = "halts", "list", "--url", guarded.url, "--token", "operator-s3cret"
    assert "CERTIFICATE_VERIFY_FAILED" in cli(*arguments).err
    system_has_it = lambda context, *_: context.load_verify_locations(guarded.folder / "ca.pem")  # noqa: E731
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", system_has_it)
    assert cli(*arguments).status == 0


def test_other_sites_pages_are_kept_out(service):
    for headers in ({"Host": "evil.example"}, {"Origin": "http://evil.example"}, {"Origin": "null"}):
        assert service.http.post("/v1/halts", json={"agent": "a", **WHY}, headers=headers).status_code == 403
    assert service.http.get("/v1/halts", headers={"Origin": service.url}).is_success
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws{service.url[4:]}/v1/agents/a/stream", origin="http://evil.example", proxy=None).__enter__()
    form = service.http.post("/v1/halts", content='{"agent": "a", "by": "b", "reason": "c"}')
    assert form.status_code == 415 and service.halts("a") == []


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--agent-token", "s3cret"], "set both"),
        (["--agent-token", "s3cret", "--operator-token", "s3cret"], "different values"),
        (["--port", 70000], "--port (OFFMAP_PORT)"),
        (["--tls-cert", __file__], "PEM"),
        (["--rule", "nope"], "nope"),
        (["--store", "postgres://db"], "a store is"),
        (["--store", "redis://:s3cret@127.0.0.1:1?typo=1"], "a Redis address"),
        (["--store", __file__], "not a database"),
        (["--store", "redis+sentinel://127.0.0.1:1"], "not supported"),
        (["nope"], "unknown model nope"),
    ],
)
def test_bad_settings_get_one_line(cli, toy, tmp_path, flags, said):
    result = cli("serve", toy.model, "--port", 0, "--store", tmp_path / "halts.db", *flags)
    assert result.status == 2 and said in result.err and result.err.count("\n") == 1 and "s3cret" not in result.err


def test_an_address_beyond_loopback_needs_tokens():
    """On the settings alone, so that a broken check opens no port."""
    with pytest.raises(offmap.InputError, match="lets other machines in"):
        Settings.read(host="0.0.0.0")


def test_a_taken_port_and_a_truncated_model(cli, toy, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("serve", toy.model, "--port", taken.getsockname()[1])
    assert result.status == 2 and "already in use" in result.err
    weights = shutil.copytree(toy.model, tmp_path / "toy") / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:100])
    result = cli("serve", tmp_path / "toy", "--port", 0)
    assert result.status == 2 and "truncated" in result.err


def test_schemathesis_finds_no_server_error(toy, tmp_path):
    with Service(toy.model, folder=tmp_path) as service:
        service.halt("arm")
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json", "--seed", "1"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--max-examples", "15"]
        command += ["--phases", "fuzzing", "--exclude-path", "/v1/events", "--generation-database", "none"]
        command += ["--suppress-health-check", "all", "--request-timeout", "60"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stdout + run.stderr
        assert service.metric("offmap_refusals_total") > 50 and "Traceback" not in service.log
