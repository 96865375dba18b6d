"""OpenAI's requests and replies, for chat and text completions."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._text.choosing import Logprob
from intelgemm._text.job import Answer, Piece
from intelgemm._text.messages import object_with
from intelgemm._text.requests import CHAT_OPTIONS, OPTIONS, Request, Requests

MAX_CHOICES = 16
_OWN = "model", "n", "stream", "stream_options", "response_format"
# These change no answer.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# These change none while they have these values.
_NEUTRAL = {"echo": False, "best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}


class HttpError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def require_model(name: Any, names: Sequence[str]) -> None:
    if name is not None and name not in names:
        raise HttpError(404, f"the model here is {names[0]}, not {name!r:.80}", "model", "model_not_found")


def _schema(given: Any) -> Any:
    wanted = object_with("response_format", given, "type", "json_schema")
    kind = checks.choice("response_format.type", wanted.get("type"), ["text", "json_object", "json_schema"])
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    keys = "name", "description", "schema", "strict"
    return object_with("response_format.json_schema", wanted.get("json_schema"), *keys).get("schema", {})


def _prompts(given: Any) -> list[Any]:
    """One text or list of tokens, or several."""
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    for prompt in (prompts := given if is_several else [given]):
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and prompt and type(prompt[0]) is int)):
            raise TypeError("prompt must be a string or a list of tokens, or a list of those")
    return list(prompts)


def _entry(logprob: Logprob) -> Json:
    return {"token": logprob.text, "logprob": max(logprob.logprob, -9999.0), "bytes": list(logprob.bytes)}


class Exchange:
    """One request, with the forms of its reply. Bad fields raise TypeError or ValueError."""

    def __init__(self, body: Any, is_chat: bool, names: Sequence[str], requests: Requests) -> None:
        if not isinstance(body, dict):
            raise TypeError("the body must be a JSON object")
        given = {name: value for name, value in body.items() if value is not None and name not in _HARMLESS}
        given = {name: value for name, value in given.items() if value != _NEUTRAL.get(name)}
        own = ("messages", "max_completion_tokens", *CHAT_OPTIONS) if is_chat else ("prompt",)
        for name in given:
            if name not in (*own, *_OWN, *OPTIONS) or name == "schema":
                problem = f"intelgemm does not apply the field {name:.60}"
                raise HttpError(400, problem, name[:60], "unsupported_parameter")
        require_model(given.get("model"), names)
        if own[0] not in given or (is_chat and not isinstance(given["messages"], list)):
            raise HttpError(400, f"{own[0]} must be given" + " as a list" * is_chat, own[0])
        self.streams = checks.flag("stream", given.get("stream", False))
        keys = "include_usage", "include_obfuscation"
        streaming = object_with("stream_options", given.get("stream_options", {}), *keys)
        self.streams_usage = checks.flag("include_usage", streaming.get("include_usage", False))
        self._is_chat, self._n = is_chat, checks.integer("n", given.get("n", 1), 1, MAX_CHOICES)
        prompts = [given["messages"]] if is_chat else _prompts(given["prompt"])
        if is_chat and not all(isinstance(message, dict) for message in prompts[0]):
            raise TypeError("each of messages must be an object")
        checks.integer("n times the number of prompts", self._n * len(prompts), 1, MAX_CHOICES)
        made = [requests.make(prompt, self._options(given)) for prompt in prompts]
        self.requests: list[Request] = [each.sibling(index) for each in made for index in range(self._n)]
        identity = f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": names[0]}
        self._offsets = [0] * len(self.requests)
        self._started = set[int]()

    def _options(self, given: Json) -> Json:
        options = {name: given[name] for name in (*OPTIONS, *CHAT_OPTIONS) if name in given}
        older = given.get("max_tokens", None if self._is_chat else 16)
        options["max_tokens"] = given.get("max_completion_tokens", older)
        options["schema"] = _schema(given.get("response_format", {"type": "text"}))
        if "seed" in given:
            options["seed"] = checks.integer("seed", given["seed"], -1 << 63, (1 << 64) - 1) % (1 << 64)
        checks.real("temperature", given.get("temperature", 0), 0, 2)
        return options

    def _logprobs(self, index: int, logprobs: Sequence[Logprob] | None) -> Json | None:
        if logprobs is None:
            return None
        if self._is_chat:
            content = [_entry(each) | {"top_logprobs": list(map(_entry, each.top))} for each in logprobs]
            return {"content": content, "refusal": None}
        offsets = []
        for each in logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(each.text)
        tokens, values = [each.text for each in logprobs], [each.logprob for each in logprobs]
        tops = [{one.text: one.logprob for one in (*each.top, each)} for each in logprobs]
        return {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets}

    def framed(self, choices: list[Json], answers: list[Answer] | None = None) -> Json:
        usage = answers and self._usage(answers)
        kind = "text_completion" if not self._is_chat else "chat.completion" + ".chunk" * self.streams
        counts = {"usage": usage} if usage or self.streams_usage else {}
        return self._head | {"object": kind, "choices": choices} | counts

    def _usage(self, answers: list[Answer]) -> Json:
        firsts = answers[:: self._n]
        prompt = sum(each.prompt_tokens for each in firsts)
        new = sum(len(each.tokens) for each in answers)
        usage = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return usage | {"prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in firsts)}}

    def whole(self, answers: list[Answer]) -> Json:
        choices = []
        for index, answer in enumerate(answers):
            message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
            if answer.reasoning:  # clients differ in their name for it
                message |= dict.fromkeys(("reasoning", "reasoning_content"), answer.reasoning)
            if answer.tool_calls:
                message |= {"content": answer.text or None, "tool_calls": answer.tool_calls}
            logprobs = self._logprobs(index, answer.logprobs)
            choice = {"index": index, "logprobs": logprobs, "finish_reason": answer.finish_reason}
            choices.append(choice | ({"message": message} if self._is_chat else {"text": answer.text}))
        return self.framed(choices, answers)

    def chunk(self, index: int, piece: Piece, answer: Answer) -> Json:
        delta: Json = {} if index in self._started else {"role": "assistant", "content": ""}
        self._started.add(index)
        delta |= {"content": piece.text} if piece.text else {}
        delta |= dict.fromkeys(("reasoning", "reasoning_content") if piece.reasoning else (), piece.reasoning)
        if piece.is_last and answer.tool_calls:
            delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(answer.tool_calls)]
        logprobs = self._logprobs(index, [piece.logprob] if piece.logprob else None)
        reason = answer.finish_reason if piece.is_last else None
        choice = {"index": index, "logprobs": logprobs, "finish_reason": reason}
        return self.framed([choice | ({"delta": delta} if self._is_chat else {"text": piece.text})])
