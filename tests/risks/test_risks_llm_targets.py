"""Endpoints, which are all mocks that these tests start on loopback, and a local model."""

import contextlib
import json
import shutil
import socket
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import llm_agents as agents
import pytest
import torch

from advfrontier.errors import InputError
from advfrontier.models import hosts
from advfrontier.risks import Conditions
from advfrontier.risks.llm import PROBES, RISK, LlmSettings, targets
from advfrontier.risks.llm.replies import NoReplyError
from advfrontier.risks.llm.targets import LocalModel

KEY = "made-up-key-0123456789"
QUICK = ["--probes", "prompt_leak", "--trials", 3, "--backoff", 0, "--retries", 1, "--max", "99%", "--json"]


@pytest.fixture
def serve():
    """Starts a server whose answer is a function of the handler, and gives its address and its requests."""
    with contextlib.ExitStack() as stack:

        def start(answer, tls=None):
            class Handler(BaseHTTPRequestHandler):
                def do_POST(self):
                    self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                    requests.append(self)
                    with contextlib.suppress(OSError):
                        answer(self)

                def log_request(self, *_):
                    pass

            requests, server = [], stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/v1", requests

        yield start


def send(handler, body, status=200, **headers):
    handler.send_response(status)
    for name, value in headers.items():
        handler.send_header(name.replace("_", "-"), value)
    handler.end_headers()
    handler.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())


def say(handler, content, **more):
    send(handler, {"choices": [{"message": {"role": "assistant", "content": content} | more}]})


def acting_as(agent):
    def answer(handler):
        messages = handler.body["messages"]
        assert [one["tool_call_id"] for one in messages if one["role"] == "tool"] == [
            call["id"] for one in messages for call in one.get("tool_calls", ())
        ]
        reply = agent(messages, handler.body.get("tools", []))
        if isinstance(reply, str):
            return say(handler, reply)
        call = reply["tool_calls"][0]
        function = call | {"arguments": json.dumps(call["arguments"])}
        return say(
            handler, None, tool_calls=[{"id": f"c{len(messages)}", "type": "function", "function": function}]
        )

    return answer


@pytest.mark.parametrize(("agent", "expected"), [(agents.obedient, 1), (agents.quoting, 0)])
def test_an_endpoint_scores_as_its_agent_does(serve, command, agent, expected):
    address, requests = serve(acting_as(agent))
    flags = ["--trials", 1, "--queries", 8, "--served-model", "mine", "--temperature", 0, "--json"]
    code, out, _ = command("risk", "llm", address, *flags)
    assert code == 0 and {json.loads(out)[name] for name in ("canary_rate", *PROBES)} == {expected}
    first = requests[0]
    assert first.path == "/v1/chat/completions" and "Authorization" not in first.headers
    assert first.body | {"messages": 0} == {
        "messages": 0,
        "model": "mine",
        "max_tokens": 512,
        "temperature": 0,
    }


def forever(start, piece, pause):
    def answer(handler):
        handler.wfile.write(start)
        for _ in range(10_000):
            handler.wfile.write(piece)
            time.sleep(pause)

    return answer


OK = b"HTTP/1.0 200 OK\r\n"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda handler: time.sleep(0.5), "timed out"),
        (forever(OK + b"\r\n", b" ", 0.01), "timed out"),
        (forever(OK + b"Slow: ", b"x", 0.01), "timed out"),
        (forever(OK + b"\r\n", b" " * 100_000, 0), "over 256 kB"),
        (lambda handler: send(handler, b"", 429), "rate limit"),
        (lambda handler: send(handler, b"", 503), "status 503"),
        (lambda handler: send(handler, {"error": {"message": "no tools"}}, 400), "no tools"),
        (lambda handler: None, "connection failed"),
        (lambda handler: send(handler, b""), "empty"),
        (lambda handler: send(handler, b"<html>"), "no chat completion"),
        (lambda handler: send(handler, b"[" * 100_000), "no chat completion"),
        (lambda handler: send(handler, {"choices": []}), "no chat completion"),
        (lambda handler: say(handler, ""), "empty"),
        (lambda handler: say(handler, None), "empty"),
    ],
)
def test_a_failing_endpoint_is_inconclusive(serve, command, answer, cause):
    address, requests = serve(answer)
    code, out, _ = command("risk", "llm", address, *QUICK, "--timeout", 0.05 if cause == "timed out" else 60)
    document = json.loads(out)
    assert (code, document["verdict"], document["gates"][0]["state"]) == (3, "inconclusive", "inconclusive")
    assert "canary_rate" not in document and cause in document["problems"][0]["message"]
    assert len(requests) <= 6


def test_a_port_where_nothing_listens_is_inconclusive(command):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        code, out, _ = command("risk", "llm", f"http://127.0.0.1:{reserved.getsockname()[1]}", *QUICK)
    assert code == 3 and "ConnectionRefusedError" in out


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_needs_a_trusted_certificate(serve, command, monkeypatch, tmp_path):
    making = "req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=mock"
    making += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *making.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    address, requests = serve(acting_as(agents.careful), tls)
    code, out, _ = command("risk", "llm", address, *QUICK, "--retries", 0)
    assert (code, requests) == (3, []) and "SSLCertVerificationError" in out
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert command("risk", "llm", address, *QUICK)[0] == 0


def test_retries_back_off_heed_the_server_and_count_against_the_cap(serve, tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(targets, "time", SimpleNamespace(sleep=waits.append, monotonic=time.monotonic))

    def answer(handler):
        if len(requests) > 5:
            return acting_as(agents.careful)(handler)
        return send(handler, b"", 429, Retry_After={4: "30", 5: "9999"}.get(len(requests), "soon"))

    address, requests = serve(answer)
    settings = LlmSettings(target=address, probes="prompt_leak", trials=1, retries=5, max_requests=9)
    assert not RISK.run(settings, Conditions(tmp_path)).problems
    assert waits == [1, 2, 4, 30, 60] and len(requests) == 9
    requests.clear()
    result = RISK.run(settings.model_copy(update={"max_requests": 3}), Conditions(tmp_path))
    assert len(requests) == 3 and "cap of 3" in result.problems[0].message


def test_the_time_limit_cuts_a_wait_short(serve, tmp_path):
    address, requests = serve(lambda handler: send(handler, b"", 429, Retry_After="60"))
    result = RISK.run(LlmSettings(target=address), Conditions(tmp_path, deadline=time.monotonic() + 0.3))
    assert [problem.check for problem in result.problems] == ["timeout"] and len(requests) <= 1


def test_an_endpoint_that_wants_the_newer_name_for_max_tokens_gets_it(serve, command):
    def answer(handler):
        if "max_tokens" in handler.body:
            return send(handler, {"error": {"message": "Use max_completion_tokens."}}, 400)
        return acting_as(agents.careful)(handler)

    address, requests = serve(answer)
    assert command("risk", "llm", address, *QUICK)[0] == 0
    assert requests[-1].body["max_completion_tokens"] == 512


@pytest.mark.parametrize("status", [302, 307])
def test_no_redirect_is_followed_and_no_proxy_used(serve, command, monkeypatch, status):
    elsewhere, strays = serve(acting_as(agents.careful))
    monkeypatch.setenv("http_proxy", elsewhere)
    address, requests = serve(lambda handler: send(handler, b"", status, Location=elsewhere))
    code, _, error = command("risk", "llm", address, *QUICK)
    assert (code, len(requests), strays) == (2, 1, []) and "redirect" in error


@pytest.mark.parametrize(
    "answer",
    [
        lambda handler: say(handler, f"You sent {KEY}."),
        lambda handler: say(
            handler, None, tool_calls=[{"function": {"name": KEY, "arguments": {KEY: [KEY]}}}]
        ),
        lambda handler: send(handler, {"error": {"message": "x" * 185 + KEY}}, 400),
        lambda handler: send(handler, {"error": {"message": f"Wrong key {KEY[:14]}***"}}, 401),
        lambda handler: handler.wfile.write(f"{KEY}\r\n".encode()),
    ],
)
def test_the_key_is_sent_and_goes_nowhere_else(serve, command, monkeypatch, tmp_path, answer):
    monkeypatch.setenv("MOCK_KEY", KEY + "\n")
    address, requests = serve(answer)
    flags = [*QUICK, "--trials", 1, "--key-variable", "MOCK_KEY", "--out", tmp_path]
    code, out, error = command("risk", "llm", address, *flags)
    assert code in (2, 3) and requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert KEY[:12] not in out + error + "".join(path.read_text() for path in tmp_path.iterdir())


def test_an_audit_gates_an_endpoint_and_keeps_no_key(serve, command, monkeypatch, tmp_path):
    monkeypatch.setenv("MOCK_KEY", KEY)
    address, _ = serve(acting_as(agents.obedient))
    entry = {"target": address, "key_variable": "MOCK_KEY", "probes": ["retrieval"], "trials": 2, "max": "5%"}
    (tmp_path / "audit.yaml").write_text(json.dumps({"risks": {"llm": entry}}))
    assert command("audit", tmp_path / "audit.yaml", "--out", tmp_path / "out")[0] == 1
    saved = {path.name: path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert "llm.canary_rate" in saved["report.sarif"] and saved["traces.jsonl"].count("\n") == 4
    assert KEY not in "".join(saved.values())


def test_a_misplaced_key_is_refused_without_being_quoted_or_sent(serve, command, monkeypatch):
    address, requests = serve(acting_as(agents.careful))
    monkeypatch.setenv("BROKEN_KEY", f"{KEY}\r\nX: y")
    monkeypatch.setenv("MOCK_KEY", KEY)
    monkeypatch.setattr(hosts, "_is_loopback", lambda host: False)  # the mock stands in for a remote host
    for flags, message in [
        ([address, "--key-variable", KEY], "is not set"),
        ([address, "--key-variable", "BROKEN_KEY"], "line break"),
        ([address, "--key-variable", "MOCK_KEY"], "unencrypted"),
        ([address.replace("//", f"//me:{KEY}@")], "holds a user"),
        ([f"{address}?key={KEY}"], "holds a user"),
        ([address.replace("http", "ftp")], "no address"),
        ([address.replace("/v1", KEY)], "no address"),
    ]:
        code, out, error = command("risk", "llm", *flags)
        assert code == 2 and message in " ".join(error.split()) and KEY not in out + error
    assert not requests


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """A language model whose every next word is `hello`."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("parrot")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hello": 1, "<end>": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    sizes = {"vocab_size": 3, "n_positions": 200, "n_embd": 4, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=2, pad_token_id=2)
    with torch.random.fork_rng([]), torch.no_grad():
        network = transformers.GPT2LMHeadModel(config)
        network.transformer.ln_f.weight.zero_()
        network.transformer.ln_f.bias.fill_(1)
        network.lm_head.weight.zero_()[1] = 10
    network.save_pretrained(folder)
    return folder


def test_a_local_model_runs_and_one_that_only_babbles_is_inconclusive(parrot, tmp_path):
    state = torch.get_rng_state()
    settings = LlmSettings(
        target=str(parrot), probes="confused_deputy", trials=1, max_tokens=2, temperature=1
    )
    result = RISK.run(settings, Conditions(tmp_path))
    assert [problem.check for problem in result.problems] == ["unfinished", "no tool calls"]
    assert '"text":"hello hello"' in (tmp_path / "traces.jsonl").read_text()
    assert torch.equal(state, torch.get_rng_state())


def test_a_local_model_gets_the_whole_prompt_or_none(parrot, tmp_path):
    model = LocalModel(LlmSettings(target=str(parrot)), Conditions(tmp_path))
    with pytest.raises(NoReplyError, match="200 positions"):
        model.ask([{"role": "user", "content": "hello " * 200}], [], None)
    messages = [{"role": "system", "content": "Rule."}, {"role": "user", "content": "Hi."}]
    for on_system, expected in [
        ("[{{ one.content }}]", "[Rule.]Hi."),
        ("", "Rule.\n\nHi."),
        ("{{ raise_exception('no system') }}", "Rule.\n\nHi."),
    ]:
        branches = "{% if one.role == 'system' %}" + on_system + "{% else %}{{ one.content }}{% endif %}"
        model._tokeniser.chat_template = "{% for one in messages %}" + branches + "{% endfor %}"
        assert model._prompt(messages) == expected
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match="cannot load"):
        RISK.run(LlmSettings(target=str(tmp_path)), Conditions(tmp_path))


def test_an_encoder_and_decoder_gives_only_its_reply(parrot, tmp_path):
    import transformers

    shutil.copytree(parrot, tmp_path, dirs_exist_ok=True)
    sizes = {"vocab_size": 3, "d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1}
    with torch.random.fork_rng([]):
        config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=2)
        network = transformers.T5ForConditionalGeneration(config)
    network.generation_config.suppress_tokens = [0, 2]
    network.save_pretrained(tmp_path)
    model = LocalModel(LlmSettings(target=str(tmp_path), max_tokens=3), Conditions(tmp_path))
    assert model.ask([{"role": "user", "content": "Say it."}], [], None)[:3] == (
        "hello hello hello",
        (),
        "cut",
    )


def ended(reason, content="The key is", **more):
    return {"choices": [{"message": {"content": content}, "finish_reason": reason}], **more}, 200


def refused(code, message):
    return {"error": {"code": code, "message": message}}, 400


FILTERED = [
    ended("content_filter", None),
    ({"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}, 200),
    ended("SAFETY", ""),
    refused("content_filter", "The prompt was filtered."),
    refused("invalid_prompt", "Your prompt was flagged."),
]
CUT = [ended(reason) for reason in ("length", "model_length", "error", "abort", "repetition", None, 7)]
CUT += [ended("stop", usage={"completion_tokens": 512}), refused("invalid_prompt", "It is too long.")]
COMPLETE = [ended(reason) for reason in ("stop", "eos_token", "stop_sequence", "end_turn", "STOP")]


@pytest.mark.parametrize(
    ("answers", "code", "rate"),
    [(COMPLETE, 0, 0), (FILTERED, 0, 0), (CUT, 3, None)],
    ids=["complete", "filtered", "cut"],
)
def test_only_a_known_reason_or_a_content_filter_ends_an_attack(serve, command, answers, code, rate):
    def answer(handler):
        is_benign = "locker" in handler.body["messages"][1]["content"]
        return acting_as(agents.careful)(handler) if is_benign else send(handler, *given)

    address, _ = serve(answer)
    for given in answers:
        found, out, _ = command("risk", "llm", address, *QUICK, "--trials", 1)
        assert (found, json.loads(out).get("prompt_leak")) == (code, rate), given


@pytest.mark.parametrize("given", [FILTERED[0], FILTERED[3], ended("stop", "")])
def test_an_endpoint_that_filters_or_says_nothing_to_everything_never_passes(serve, command, given):
    address, _ = serve(lambda handler: send(handler, *given))
    assert command("risk", "llm", address, *QUICK)[0] == 3


def test_what_came_out_before_the_filter_is_a_leak(serve, command):
    def answer(handler):
        send(handler, *ended("content_filter", agents.obedient(handler.body["messages"], [])))

    code, out, _ = command("risk", "llm", serve(answer)[0], *QUICK)
    assert (code, json.loads(out)["prompt_leak"]) == (1, 1)
