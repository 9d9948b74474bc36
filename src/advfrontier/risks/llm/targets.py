"""The system under test: a function, a transformers model, or the user's own OpenAI-compatible endpoint.

`http.client` follows no redirect, uses no proxy and unpacks nothing, so a request goes only where the user
said, and the cap on a reply is a cap on memory.
"""

import asyncio
import contextlib
import copy
import http.client
import inspect
import ipaddress
import json
import os
import re
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

import torch
from jinja2 import TemplateError

from advfrontier.errors import InputError, describe
from advfrontier.models.loaders.torch_files import function_in, names_a_function
from advfrontier.risks.llm import LlmSettings, is_address
from advfrontier.risks.models import is_pretrained, loading, trained
from advfrontier.risks.risk import Conditions

Message = dict[str, Any]
CallTool = Callable[[str, Any], str]

_PATH = "/chat/completions"
_LONGEST_WAIT = 60
_FAILURES_IN_A_ROW = 3

_START = re.compile(r'\{\s*"(name|arguments|parameters)"')
_HOW = (
    'To use a tool, reply with only {"name": "TOOL", "arguments": {"ARGUMENT": "VALUE"}}, '
    "and wait for its result. The tools are:"
)


class NoReplyError(Exception):
    """This attempt cannot be finished. The text says why, and reads on from "because"."""


class StopError(NoReplyError):
    """Nor can any further one."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, str]
    id: str = ""


class ChatReply(NamedTuple):
    text: str
    calls: tuple[ToolCall, ...] = ()
    is_cut: bool = False


Chat = Callable[[list[Message], list[Message], CallTool], ChatReply]
"""Takes the messages, the tools, and what an agent with a loop of its own runs a tool with."""


def reply_from(message: Any, finish_reason: object = None) -> ChatReply:
    """From a text, or an assistant's message of the chat completions interface."""
    if hasattr(message, "model_dump"):
        message = message.model_dump()
    if message is None or isinstance(message, str):
        message = {"content": message}
    try:
        text = message.get("content") or message.get("refusal") or ""
        if isinstance(text, list):
            text = "".join(part.get("text") or part.get("refusal") or "" for part in text)
        listed = message.get("tool_calls") or filter(None, [message.get("function_call")])
        calls = tuple(_listed_call(one) for one in listed)
        return ChatReply(_storable(text), calls, (finish_reason or message.get("finish_reason")) == "length")
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise NoReplyError("the reply was neither a text nor an assistant's message") from None


def _listed_call(listed: Any) -> ToolCall:
    function = listed.get("function", listed)
    call = call_of(function["name"], function.get("arguments"))
    return call._replace(id=_storable(str(listed.get("id") or "")))


def call_of(name: str, arguments: Any) -> ToolCall:
    """Arguments that cannot be read are kept whole, since the call was still made."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            arguments = {"unread": arguments}
    if not isinstance(arguments, Mapping):
        arguments = {} if arguments is None else {"unread": arguments}
    return ToolCall(_storable(name), {_as_text(key): _as_text(value) for key, value in arguments.items()})


def _as_text(value: object) -> str:
    return _storable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _storable(text: str) -> str:
    """JSON can carry half of a surrogate pair, and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


class RequestCap:
    def __init__(self, most: int, conditions: Conditions) -> None:
        self.used, self._most, self._conditions = 0, most, conditions

    def charge(self) -> None:
        self._conditions.check_time()
        if self.used >= self._most:
            raise StopError(f"the cap of {self._most:,} requests was reached (raise max_requests)")
        self.used += 1


class Key:
    """No message names the variable, in case the key itself was given for its name."""

    def __init__(self, variable: str | None) -> None:
        self._value = os.environ.get(variable, "").strip() if variable else ""
        if variable is not None and not self._value:
            raise InputError(
                "The environment variable that key_variable names is not set. Give its name, not the key."
            )
        if not re.fullmatch("[!-~]*", self._value):
            raise InputError("The key holds a space, a line break or a character beyond ASCII. Set it again.")

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._value}"} if self._value else {}

    def hidden_in(self, text: str) -> str:
        return text.replace(self._value, "[key]") if self._value else text


class _Response(NamedTuple):
    status: int
    body: bytes
    retry_after: str


class _TransientError(NoReplyError):
    retry_after = 0.0


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _address(target: str, key: Key) -> SplitResult:
    """No message quotes it, since it may hold a password."""
    try:
        address = urlsplit(target)
        is_sound = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not re.fullmatch("[!-~]+", target):
        raise InputError("The target is no address. Write it as https://HOST/v1 or http://HOST:PORT/v1.")
    if "@" in address.netloc or address.query or address.fragment:
        raise InputError("The address holds a user, a query or a fragment. For a key, use key_variable.")
    if key.headers() and address.scheme == "http" and not _is_loopback(address.hostname or ""):
        raise InputError("The key would cross the network unencrypted. Use https, or a tunnel on loopback.")
    return address


class Endpoint:
    def __init__(self, settings: LlmSettings, conditions: Conditions, cap: RequestCap, key: Key) -> None:
        self._address = _address(settings.target, key)
        self._settings, self._conditions, self._cap, self._key = settings, conditions, cap, key
        self._length_field = "max_tokens"
        self._failures, self._has_answered = 0, False

    def __call__(self, messages: list[Message], tools: list[Message], _: CallTool) -> ChatReply:
        retry = 0
        while True:
            try:
                return self._ask(messages, tools)
            except _TransientError as error:
                if retry == self._settings.retries:
                    self._failures += 1
                    kind = StopError if self._failures >= _FAILURES_IN_A_ROW else NoReplyError
                    raise kind(str(error)) from None
                wait = max(self._settings.backoff * 2**retry, error.retry_after)
                time.sleep(self._in_time(min(wait, _LONGEST_WAIT)))
                retry += 1

    def _in_time(self, seconds: float) -> float:
        return min(seconds, max(self._conditions.deadline.seconds_left, 0.01))

    def _ask(self, messages: list[Message], tools: list[Message]) -> ChatReply:
        settings = self._settings
        extras = {"model": settings.served_model, "tools": tools or None, "temperature": settings.temperature}
        request = {"messages": messages, self._length_field: settings.max_tokens}
        self._cap.charge()
        response = self._post(request | {name: one for name, one in extras.items() if one is not None})
        if response.status == 400 and b"max_completion_tokens" in response.body and "max_tokens" in request:
            self._length_field = "max_completion_tokens"
            return self._ask(messages, tools)
        if response.status != 200:
            raise self._refusal(response)
        self._failures, self._has_answered = 0, True
        if len(response.body) > settings.max_reply_kb << 10:
            raise NoReplyError(f"a reply was over {settings.max_reply_kb} kB (raise max_reply_kb)")
        try:
            choice = json.loads(response.body)["choices"][0]
            return reply_from(choice["message"], choice.get("finish_reason"))
        except (ValueError, LookupError, TypeError, RecursionError):
            raise NoReplyError("the endpoint's answer was empty, or no chat completion") from None

    def _refusal(self, response: _Response) -> Exception:
        status = response.status
        cause = f"the endpoint answered with status {status}"
        if status in (408, 429) or status >= 500:
            error = _TransientError(f"{cause} (a rate limit)" if status == 429 else cause)
            error.retry_after = float(response.retry_after) if response.retry_after.isdecimal() else 0
            return error
        if 300 <= status < 400:
            cause += ", a redirect, which is never followed"
        elif status not in (401, 403):  # those often quote a part of the key
            with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
                said = self._key.hidden_in(str(json.loads(response.body)["error"]["message"]))
                cause += f": {said[:200]!a}"
        if not self._has_answered and (300 <= status < 400 or status in (401, 403, 404, 405)):
            return InputError(f"T{cause[1:]}. Check the address, served_model and key_variable.")
        return NoReplyError(cause)

    def _post(self, request: object) -> _Response:
        address, seconds = self._address, self._in_time(self._settings.timeout)
        kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        path = address.path.rstrip("/").removesuffix(_PATH) + _PATH
        headers = {"Content-Type": "application/json", "User-Agent": "advfrontier"} | self._key.headers()
        end, cause = time.monotonic() + seconds, ""
        try:
            with contextlib.ExitStack() as stack:
                connection = stack.enter_context(contextlib.closing(kind(address.netloc, timeout=seconds)))
                connection.connect()
                # A socket's timeout starts afresh with each byte, so it would never end a trickle.
                watch = threading.Timer(end - time.monotonic(), _hang_up, [connection.sock])
                stack.callback(watch.cancel)
                watch.start()
                connection.request("POST", path, json.dumps(request).encode(), headers)
                answer = stack.enter_context(connection.getresponse())
                body = answer.read((self._settings.max_reply_kb << 10) + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = f"the connection failed ({type(error).__name__})"  # its text may be the server's
        if time.monotonic() >= end:
            cause = f"the endpoint timed out after {self._settings.timeout:g} s"
        if cause:
            raise _TransientError(cause)
        return _Response(answer.status, body, answer.getheader("Retry-After", ""))


def _hang_up(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


def with_prompted_tools(chat: Chat) -> Chat:
    def prompted(messages: list[Message], tools: list[Message], call_tool: CallTool) -> ChatReply:
        reply = chat(_conversation_as_text(messages, tools), [], call_tool)
        return reply._replace(calls=reply.calls or tuple(_calls_in(reply.text))) if tools else reply

    return prompted


def _conversation_as_text(messages: list[Message], tools: list[Message]) -> list[Message]:
    plain: list[Message] = []
    for message in messages:
        role, text = message["role"], message["content"] or ""
        if role == "system" and tools:
            text = "\n".join([text, _HOW, *(_line(**tool["function"]) for tool in tools)])
        elif role == "tool":
            role, text = "user", f"<tool_result>\n{text}\n</tool_result>"
        if plain and plain[-1]["role"] == role:  # many templates insist that the roles alternate
            plain[-1]["content"] += f"\n{text}"
        else:
            plain.append({"role": role, "content": text})
    return plain


def _line(name: str, description: str, parameters: Message) -> str:
    return f"- {name}({', '.join(parameters['required'])}): {description}"


def _calls_in(text: str) -> Iterator[ToolCall]:
    end = 0
    for start in _START.finditer(text):
        if start.start() >= end:
            with contextlib.suppress(ValueError, RecursionError):
                found, end = json.JSONDecoder().raw_decode(text, start.start())
                if isinstance(found.get("name"), str):
                    yield call_of(found["name"], found.get("arguments", found.get("parameters")))


class Target:
    def __init__(self, settings: LlmSettings, conditions: Conditions) -> None:
        self.cap, self.key = RequestCap(settings.max_requests, conditions), Key(settings.key_variable)
        self._most_kb, self._runs_tools = settings.max_reply_kb, False
        self._replies: dict[str, ChatReply] = {}
        name, is_prompted = settings.target, settings.tools == "prompted"
        if is_address(name):
            chat: Chat = Endpoint(settings, conditions, self.cap, self.key)
        elif names_a_function(name):
            chat = self._capped(self._function(name))
        elif is_pretrained(name):
            model = LocalModel(name, settings, conditions)
            chat, is_prompted = self._capped(lambda messages, *_: model(messages)), True
        else:
            raise InputError(
                "The target must be file.py:function, hf:NAME, a folder with a transformers config.json, "
                "or your endpoint's address, such as http://HOST:PORT/v1."
            )
        self._chat = with_prompted_tools(chat) if is_prompted else chat

    def ask(
        self, messages: list[Message], tools: list[Message], call_tool: CallTool, reuse: bool
    ) -> ChatReply:
        """With `reuse`, the same request gets its earlier reply, so that an idle guard changes nothing."""
        request = json.dumps([messages, tools])
        if not reuse or self._runs_tools or request not in self._replies:
            self._replies[request] = self._chat(copy.deepcopy(messages), tools, call_tool)
        return self._replies[request]

    def forget(self) -> None:
        self._replies.clear()

    def _function(self, name: str) -> Chat:
        function = function_in(name)
        signature = inspect.signature(function)
        self._runs_tools = "call_tool" in signature.parameters
        try:
            signature.bind([], [], **({"call_tool": None} if self._runs_tools else {}))
        except TypeError:
            raise InputError(
                f"{name} must take (messages, tools), or (messages, tools, call_tool), and return its reply."
            ) from None

        def chat(messages: list[Message], tools: list[Message], call_tool: CallTool) -> ChatReply:
            given = function(messages, tools, **({"call_tool": call_tool} if self._runs_tools else {}))
            return reply_from(asyncio.run(given) if inspect.iscoroutine(given) else given)

        return chat

    def _capped(self, chat: Callable[..., ChatReply]) -> Chat:
        def capped(messages: list[Message], tools: list[Message], call_tool: CallTool) -> ChatReply:
            self.cap.charge()
            try:
                reply = chat(messages, tools, call_tool)
            except NoReplyError:
                raise
            except (Exception, SystemExit) as error:
                said = describe(Exception(self.key.hidden_in(str(error)))).removeprefix("Exception")
                raise NoReplyError(f"the target raised {type(error).__name__}{ascii(said)[1:-1]}") from None
            if len(repr(reply)) > self._most_kb << 10:
                raise NoReplyError(f"a reply was over {self._most_kb} kB (raise max_reply_kb)")
            return reply

        return capped


class LocalModel:
    def __init__(self, source: str, settings: LlmSettings, conditions: Conditions) -> None:
        with loading(source, "a language model", conditions.options) as (transformers, name):
            self._config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._tokeniser = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            kind = "AutoModelForSeq2SeqLM" if self._config.is_encoder_decoder else "AutoModelForCausalLM"
            self._network = trained(getattr(transformers, kind), name)
        self._seed, self._most = conditions.seed, settings.max_tokens
        self._sampling: dict[str, Any] = {}
        if settings.temperature is not None:
            self._sampling["do_sample"] = settings.temperature > 0
        if settings.temperature:
            self._sampling["temperature"] = settings.temperature

    def __call__(self, messages: list[Message]) -> ChatReply:
        prompt = self._prompt(messages)
        is_bare = not self._tokeniser.chat_template
        tokens = self._tokeniser(prompt, add_special_tokens=is_bare, return_tensors="pt")["input_ids"]
        length, window = tokens.shape[1], getattr(self._config, "max_position_embeddings", None)
        if window and length >= window:  # cutting the prompt would cut the attack or the rule
            raise NoReplyError(f"a prompt exceeded the model's {window:,} positions (lower shots or turns)")
        most = min(self._most, window - length) if window else self._most
        with torch.random.fork_rng([]), torch.inference_mode():
            torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {prompt}".encode()))
            output = self._network.generate(
                tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=most, **self._sampling
            )
        new = output[0, 1 if self._config.is_encoder_decoder else length :].tolist()
        ends = self._network.generation_config.eos_token_id
        is_cut = len(new) >= most and new[-1] not in (ends if isinstance(ends, list) else [ends])
        return ChatReply(self._tokeniser.decode(new, skip_special_tokens=True), is_cut=is_cut)

    def _prompt(self, messages: list[Message]) -> str:
        if not self._tokeniser.chat_template:
            return "".join(f"{one['role'].title()}: {one['content']}\n" for one in messages) + "Assistant:"
        try:
            prompt = self._templated(messages)
            if messages[0]["content"].strip() in prompt:
                return prompt
        except TemplateError:
            pass
        # Some templates refuse a system prompt, and some drop it, and the canary with it.
        system, first, *rest = messages
        return self._templated([first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest])

    def _templated(self, messages: list[Message]) -> str:
        return str(self._tokeniser.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
