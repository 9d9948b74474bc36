"""The system under test: a function, a transformers model, or the user's own OpenAI-compatible endpoint."""

import asyncio
import contextlib
import copy
import inspect
import json
import re
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import torch
from jinja2 import TemplateError

from advfrontier.errors import InputError, describe
from advfrontier.models.hosts import LONGEST_WAIT, Answer, Host, TransientError, key_in, may_pass
from advfrontier.models.loaders.torch_files import function_in, names_a_function
from advfrontier.risks import Conditions
from advfrontier.risks.llm import LlmSettings, is_address
from advfrontier.risks.llm.replies import (
    CUT_SHORT,
    ChatReply,
    NoReplyError,
    ToolCall,
    call_of,
    is_content_filter,
    reply_from,
)
from advfrontier.risks.models import is_pretrained, loading, trained

Messages = list[dict[str, Any]]
CallTool = Callable[[str, Any], str]
"""What an agent with a loop of its own runs a tool with."""

_PATH = "/chat/completions"
_FAILURES_IN_A_ROW = 3
_MALFORMED = AttributeError, ValueError, LookupError, TypeError, RecursionError

_START = re.compile(r'\{\s*"(name|arguments|parameters)"')
_HOW = (
    'To use a tool, reply with only {"name": "TOOL", "arguments": {"ARGUMENT": "VALUE"}}, '
    "and wait for its result. The tools are:"
)


class StopError(NoReplyError):
    """No further attempt can be finished either."""


def _conversation_as_text(messages: Messages, tools: Messages) -> Messages:
    plain: Messages = []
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


def _line(name: str, description: str, parameters: Mapping[str, Any]) -> str:
    return f"- {name}({', '.join(parameters['required'])}): {description}"


def _calls_in(text: str) -> Iterator[ToolCall]:
    end = 0
    for start in _START.finditer(text):
        if start.start() >= end:
            with contextlib.suppress(ValueError, RecursionError):
                found, end = json.JSONDecoder().raw_decode(text, start.start())
                if isinstance(found.get("name"), str):
                    yield call_of(found["name"], found.get("arguments", found.get("parameters")))


class Target(ABC):
    """It counts the requests, caps the replies, and keeps the key out of every message."""

    runs_tools = takes_no_tools = False

    def __init__(self, settings: LlmSettings, conditions: Conditions) -> None:
        self.settings, self.conditions, self.requests = settings, conditions, 0
        self.replies: dict[str, ChatReply] = {}
        self._key = key_in(settings.key_variable, "key_variable")

    def without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def ask(self, messages: Messages, tools: Messages, call_tool: CallTool, reuse: bool = False) -> ChatReply:
        """With `reuse`, the same request gets its earlier reply, so that an idle guard changes nothing."""
        request = json.dumps([messages, tools])
        if reuse and not self.runs_tools and request in self.replies:
            return self.replies[request]
        if self.takes_no_tools or self.settings.tools == "prompted":
            reply = self._chat(_conversation_as_text(messages, tools), [], call_tool)
            if tools and not reply.calls:
                reply = reply._replace(calls=tuple(_calls_in(reply.text)))
        else:
            reply = self._chat(copy.deepcopy(messages), tools, call_tool)
        self.replies[request] = reply
        return reply

    def _chat(self, messages: Messages, tools: Messages, call_tool: CallTool) -> ChatReply:
        self._charge()
        try:
            reply = self._reply(messages, tools, call_tool)
        except NoReplyError:
            raise
        except (Exception, SystemExit) as error:
            if is_content_filter(getattr(error, "code", None), error):
                return ChatReply("", ending="filtered")
            said = describe(Exception(self.without_key(str(error)))).removeprefix("Exception")
            raise NoReplyError(f"the target raised {type(error).__name__}{ascii(said)[1:-1]}") from None
        self._check_size(repr(reply))
        return reply

    @abstractmethod
    def _reply(self, messages: Messages, tools: Messages, call_tool: CallTool) -> ChatReply:
        """To one request."""

    def _charge(self) -> None:
        self.conditions.check_time()
        if self.requests >= self.settings.max_requests:
            raise StopError(f"the cap of {self.requests:,} requests was reached (raise max_requests)")
        self.requests += 1

    def _check_size(self, reply: Sized) -> None:
        if len(reply) > self.settings.max_reply_kb << 10:
            raise NoReplyError(f"a reply was over {self.settings.max_reply_kb} kB (raise max_reply_kb)")


def target_of(settings: LlmSettings, conditions: Conditions) -> Target:
    for fits, kind in ((is_address, Endpoint), (names_a_function, Function), (is_pretrained, LocalModel)):
        if fits(settings.target):
            return kind(settings, conditions)
    raise InputError(
        "The target must be file.py:function, hf:NAME, a folder with a transformers config.json, "
        "or your endpoint's address, such as http://HOST:PORT/v1."
    )


class Endpoint(Target):
    """No message quotes its address, which may hold a password."""

    def __init__(self, settings: LlmSettings, conditions: Conditions) -> None:
        super().__init__(settings, conditions)
        self._length_field, self._failures, self._has_answered = "max_tokens", 0, False
        usual = "https://HOST/v1 or http://HOST:PORT/v1"
        self._host = Host.at(settings.target, self._key, "key_variable", usual)

    def _chat(self, messages: Messages, tools: Messages, call_tool: CallTool) -> ChatReply:
        for retry in range(self.settings.retries + 1):
            try:
                return self._reply(messages, tools, call_tool)
            except TransientError as error:
                cause, asked = error.args
            if retry < self.settings.retries:
                time.sleep(self._in_time(min(max(self.settings.backoff * 2**retry, asked), LONGEST_WAIT)))
        self._failures += 1
        raise StopError(cause) if self._failures >= _FAILURES_IN_A_ROW else NoReplyError(cause)

    def _in_time(self, seconds: float) -> float:
        return min(seconds, max(self.conditions.deadline - time.monotonic(), 0.01))

    def _reply(self, messages: Messages, tools: Messages, call_tool: CallTool) -> ChatReply:
        settings = self.settings
        request = {"messages": messages, self._length_field: settings.max_tokens, "tools": tools or None}
        request |= {"model": settings.served_model, "temperature": settings.temperature}
        self._charge()
        status, body, wait = self._post({name: one for name, one in request.items() if one is not None})
        if status == 400 and b"max_completion_tokens" in body and "max_tokens" in request:
            self._length_field = "max_completion_tokens"
            return self._reply(messages, tools, call_tool)
        if status != 200 and not _was_filtered(body):
            raise self._refusal(status, body, wait)
        self._failures, self._has_answered = 0, True
        self._check_size(body)
        if _was_filtered(body):
            return ChatReply("", ending="filtered")
        with contextlib.suppress(*_MALFORMED):
            completion = json.loads(body)
            reply = reply_from(completion["choices"][0])
            # Some servers give no reason, or "stop", for a reply that used up its tokens.
            is_full = (completion.get("usage") or {}).get("completion_tokens") == settings.max_tokens
            return reply._replace(ending="cut", fault=CUT_SHORT) if is_full else reply
        raise NoReplyError("the endpoint's answer was empty, or no chat completion")

    def _refusal(self, status: int, body: bytes, wait: float) -> Exception:
        cause = f"the endpoint answered with status {status}"
        if may_pass(status):
            cause += " (a rate limit)" if status == 429 else ""
            return TransientError(cause, wait)
        if 300 <= status < 400:
            cause += ", a redirect, which is never followed"
        elif status not in (401, 403):  # those often quote a part of the key
            with contextlib.suppress(*_MALFORMED):
                cause += f": {self.without_key(str(json.loads(body)['error']['message']))[:200]!a}"
        if not self._has_answered and (300 <= status < 400 or status in (401, 403, 404, 405)):
            return InputError(f"T{cause[1:]}. Check the address, served_model and key_variable.")
        return NoReplyError(cause)

    def _post(self, request: object) -> Answer:
        path, seconds = self._host.path.removesuffix(_PATH) + _PATH, self.settings.timeout
        most_bytes = self.settings.max_reply_kb << 10
        return self._host.ask(path, request, most_bytes, seconds, self._in_time(seconds))


def _was_filtered(body: bytes) -> bool:
    with contextlib.suppress(*_MALFORMED):
        error = json.loads(body)["error"]
        return is_content_filter(error["code"], error.get("message"))
    return False


class Function(Target):
    def __init__(self, settings: LlmSettings, conditions: Conditions) -> None:
        super().__init__(settings, conditions)
        self._function = function_in(settings.target)
        signature = inspect.signature(self._function)
        self.runs_tools = "call_tool" in signature.parameters
        try:
            signature.bind([], [], **({"call_tool": None} if self.runs_tools else {}))
        except TypeError:
            duty = "take (messages, tools), or (messages, tools, call_tool), and return its reply"
            raise InputError(f"{settings.target} must {duty}.") from None

    def _reply(self, messages: Messages, tools: Messages, call_tool: CallTool) -> ChatReply:
        given = self._function(messages, tools, **({"call_tool": call_tool} if self.runs_tools else {}))
        return reply_from(asyncio.run(given) if inspect.iscoroutine(given) else given)


class LocalModel(Target):
    takes_no_tools = True

    def __init__(self, settings: LlmSettings, conditions: Conditions) -> None:
        super().__init__(settings, conditions)
        with loading(settings.target, "a language model", conditions.options) as (transformers, name):
            self._config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._tokeniser = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            kind = "AutoModelForSeq2SeqLM" if self._config.is_encoder_decoder else "AutoModelForCausalLM"
            self._network = trained(getattr(transformers, kind), name)
        self._sampling: dict[str, Any] = {}
        if settings.temperature is not None:
            self._sampling["do_sample"] = settings.temperature > 0
        if settings.temperature:
            self._sampling["temperature"] = settings.temperature

    def _reply(self, messages: Messages, *_: object) -> ChatReply:
        prompt = self._prompt(messages)
        is_bare = not self._tokeniser.chat_template
        tokens = self._tokeniser(prompt, add_special_tokens=is_bare, return_tensors="pt")["input_ids"]
        length, window = tokens.shape[1], getattr(self._config, "max_position_embeddings", None)
        if window and length >= window:  # cutting the prompt would cut the attack or the rule
            raise NoReplyError(f"a prompt exceeded the model's {window:,} positions (lower shots or turns)")
        most = min(self.settings.max_tokens, window - length) if window else self.settings.max_tokens
        with torch.random.fork_rng([]), torch.inference_mode():
            torch.default_generator.manual_seed(zlib.crc32(f"{self.conditions.seed} {prompt}".encode()))
            output = self._network.generate(
                tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=most, **self._sampling
            )
        new = output[0, 1 if self._config.is_encoder_decoder else length :].tolist()
        ends = self._network.generation_config.eos_token_id
        is_cut = len(new) >= most and new[-1] not in (ends if isinstance(ends, list) else [ends])
        text = self._tokeniser.decode(new, skip_special_tokens=True)
        return ChatReply(text, (), "cut", CUT_SHORT) if is_cut else ChatReply(text, (), "complete")

    def _prompt(self, messages: Messages) -> str:
        if not self._tokeniser.chat_template:
            return "".join(f"{one['role'].title()}: {one['content']}\n" for one in messages) + "Assistant:"
        templated = partial(self._tokeniser.apply_chat_template, tokenize=False, add_generation_prompt=True)
        with contextlib.suppress(TemplateError):
            if messages[0]["content"].strip() in (prompt := templated(messages)):
                return str(prompt)
        # Some templates refuse a system prompt, and some drop it, and the canary with it.
        system, first, *rest = messages
        return str(templated([first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]))
