"""Where a server's key goes, and where it does not. Nothing here leaves loopback."""

import json

import anyio
import httpx
import pytest

import quantcheck
from quantcheck._api_keys import without_key
from quantcheck._engines.openai.http import Connection
from quantcheck._engines.openai.keys import key_for
from tests.checks.serving.test_misbehaving import KEY, PROSE, smoke, text


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    for name in ("QUANTCHECK_API_KEY", "VLLM_API_KEY", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def elsewhere(monkeypatch):
    """Send one request through a mock transport. Return the requests it saw, and the error."""

    def send(url, response):
        requests, client = [], httpx.AsyncClient

        def handle(request):
            requests.append(request)
            return response

        def mocked(**settings):
            send.uses_proxy = settings["trust_env"]
            return client(**settings, transport=httpx.MockTransport(handle))

        with monkeypatch.context() as patch, pytest.raises(quantcheck.QuantcheckError) as error:
            patch.setattr(httpx, "AsyncClient", mocked)
            anyio.run(Connection(url, 5).request, "/models")
        return requests, str(error.value)

    return send


@pytest.mark.parametrize(
    ("host", "gets_it"),
    [
        *((host, True) for host in ("localhost", "127.0.0.1", "127.8.9.1", "::1", "0.0.0.0")),
        ("::ffff:127.0.0.1", True),
        *((host, False) for host in ("localhost.invalid", "127.0.0.1.invalid", "192.0.2.1", "")),
    ],
)
def test_vllms_key_is_only_for_loopback(monkeypatch, host, gets_it):
    monkeypatch.setenv("VLLM_API_KEY", "local")
    assert key_for(host) == ("local" if gets_it else "")
    monkeypatch.setenv("QUANTCHECK_API_KEY", "ours")
    assert key_for(host) == "ours"


def test_another_host_gets_no_vllm_key_and_its_401_says_so(monkeypatch, elsewhere):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    (request,), message = elsewhere("https://host.invalid", httpx.Response(401))
    assert "Authorization" not in request.headers
    assert "Set QUANTCHECK_API_KEY. VLLM_API_KEY was not sent" in message


def test_a_redirect_is_not_followed(monkeypatch, elsewhere):
    monkeypatch.setenv("QUANTCHECK_API_KEY", KEY)
    moved = httpx.Response(307, headers={"Location": "https://other.invalid/?code=hidden"})
    (request,), message = elsewhere("https://host.invalid", moved)
    assert (request.url.host, request.headers["Authorization"]) == ("host.invalid", f"Bearer {KEY}")
    assert "redirects" in message
    assert "hidden" not in message


@pytest.mark.parametrize(
    ("scheme", "key", "uses_proxy"),
    [("http", KEY, False), ("https", KEY, True), ("http", "", True)],
)
def test_a_proxy_is_used_only_where_it_cannot_read_the_key(
    monkeypatch, elsewhere, scheme, key, uses_proxy
):
    monkeypatch.setenv("QUANTCHECK_API_KEY", key)
    elsewhere(f"{scheme}://host.invalid", httpx.Response(401))
    assert elsewhere.uses_proxy == uses_proxy


def test_loopback_is_never_reached_through_a_proxy(server, monkeypatch):
    proxied = []
    proxy = server(lambda request: proxied.append(request) or text(PROSE)).removesuffix("/v1")
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy)
    assert smoke(server(lambda _: text(PROSE)), prompts=["Why?"]).verdict == "pass"
    assert proxied == []


@pytest.mark.parametrize(("key", "model"), [("test", "org/test-model"), ("e", "e5"), ("!", "m")])
def test_a_short_key_changes_nothing_that_is_read_or_sent(server, monkeypatch, key, model):
    def answer(request):
        if (request["model"], request["Authorization"]) != (model, f"Bearer {key}"):
            return 404, {"error": "No such model."}
        return text("!" * 40 if key == "!" else PROSE)

    monkeypatch.setenv("VLLM_API_KEY", key)
    report = smoke(server(answer, model), prompts=["Why?", "How?"])
    assert [finding.code for finding in report.findings] == (["repetition"] if key == "!" else [])
    assert report.run.quantized.revision == model


def test_a_key_that_the_server_repeats_is_in_no_output(server, monkeypatch, tmp_path):
    def answer(request):
        status, reply = text(f"{PROSE} You sent {request['Authorization']}.")
        return status, reply | {"system_fingerprint": KEY}

    monkeypatch.setenv("QUANTCHECK_API_KEY", KEY)
    outputs = {name: tmp_path / name for name in ("json", "html", "markdown")}
    report = smoke(server(answer, f"model-{KEY}"), prompts=["Why?"], **outputs)
    assert "Bearer ***" in outputs["json"].read_text()
    assert KEY not in str(report) + "".join(file.read_text() for file in outputs.values())


def test_a_key_is_masked_as_json_spells_it():
    key = 'a/b"c+d-0123'
    for quoted in (key, json.dumps(key)[1:-1], json.dumps(key)[1:-1].replace("/", "\\/")):
        assert without_key(f"bad key {quoted}!", key) == "bad key ***!"


@pytest.mark.parametrize(
    "rest", ["me:hidden@127.0.0.1:1", "127.0.0.1:1/v1?key=hidden", "127.0.0.1:1/hidden@127.0.0.1"]
)
def test_a_password_or_query_in_the_url_is_refused_and_not_repeated(command, rest):
    code, printed = command("smoke", f"http://{rest}")
    assert (code, "QUANTCHECK_API_KEY" in printed) == (2, True)
    assert "hidden" not in printed
