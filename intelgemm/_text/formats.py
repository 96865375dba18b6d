"""How each family of models writes its reasoning and its tool calls. Its template shows which way it has."""

import json
import re
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    noise: tuple[str, ...] = ()  # frames that mean nothing. The first must come before an answer


@dataclass(frozen=True)
class Calls:
    """A call is `before`, the name, `between`, the arguments and `after`. The arguments are JSON or pairs."""

    sign: str  # that its template holds
    starts: tuple[str, ...]  # any of these begins the calls
    before: str
    between: str
    after: str = ""
    pair: tuple[str, str, str] | None = None  # before the key, before the value, and after it
    head: str = ""  # a pattern for all before the arguments, if a model may write it otherwise

    @property
    def is_an_object(self) -> bool:
        """The name is in the JSON too."""
        return self.before.endswith('{"name": "')


def _deepseek(text: str) -> str:
    return text.replace("|", "\uff5c").replace("~", "\u2581")


_R1_CALLS, _R1_CALL, _R1_SEPARATOR = map(
    _deepseek, ("<|tool~calls~begin|>", "<|tool~call~begin|>", "<|tool~sep|>")
)
_R1_END, _DSML = _deepseek("<|tool~call~end|><|tool~calls~end|>"), _deepseek("|DSML|")
_GEMMA_QUOTE = '<|"|>'

# The first whose sign or closing a template holds is its format.
REASONINGS = [
    Reasoning(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        ("<|channel|>final<|message|>", "<|start|>assistant", "<|channel|>commentary<|message|>", "<|end|>"),
    ),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("<think>", "</think>"),
    Reasoning("[THINK]", "[/THINK]"),
]
CALLS = [
    Calls(  # gpt-oss
        "<|channel|>",
        ("<|channel|>commentary to=", "<|channel|>analysis to=", " to=functions."),
        "<|channel|>commentary to=functions.",
        " <|constrain|>json<|message|>",
        head=r"to=functions\.([\w.-]+)[^{]*<\|message\|>",
    ),
    Calls("<|tool_call>", ("<|tool_call>",), "<|tool_call>call:", "", "<tool_call|>"),  # Gemma 4
    Calls(  # Qwen3-Coder and Qwen3.5
        "<parameter=",
        ("<tool_call>", "<function="),
        "<tool_call>\n<function=",
        ">\n",
        "</function>\n</tool_call>",
        pair=("<parameter=", ">\n", "\n</parameter>\n"),
        head=r"<function=([\w.-]+)>",
    ),
    Calls(  # GLM
        "<arg_key>",
        ("<tool_call>",),
        "<tool_call>",
        "",
        "</tool_call>",
        pair=("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    Calls(
        "<minimax:tool_call>",
        ("<minimax:tool_call>",),
        '<minimax:tool_call>\n<invoke name="',
        '">\n',
        "</invoke>\n</minimax:tool_call>",
        pair=('<parameter name="', '">', "</parameter>\n"),
        head=r'<invoke name="([\w.-]+)">',
    ),
    Calls(  # DeepSeek-V3.2
        _DSML,
        (f"<{_DSML}function_calls>",),
        f'<{_DSML}function_calls>\n<{_DSML}invoke name="',
        '">\n',
        f"</{_DSML}invoke>\n</{_DSML}function_calls>",
        pair=(f'<{_DSML}parameter name="', '" string="true">', f"</{_DSML}parameter>\n"),
        head=r'invoke name="([\w.-]+)">',
    ),
    Calls(  # DeepSeek-V3 and R1
        f"{_R1_SEPARATOR}' + tool['function']['name'] + '\\n",
        (_R1_CALLS,),
        f"{_R1_CALLS}{_R1_CALL}function{_R1_SEPARATOR}",
        "\n```json\n",
        f"\n```{_R1_END}",
        head=_R1_SEPARATOR + r"([\w.-]+)\s*```json",
    ),
    Calls(  # DeepSeek-V3.1
        _R1_CALLS,
        (_R1_CALLS,),
        _R1_CALLS + _R1_CALL,
        _R1_SEPARATOR,
        _R1_END,
        head=rf"([\w.-]+){_R1_SEPARATOR}",
    ),
    Calls(  # Kimi
        "<|tool_calls_section_begin|>",
        ("<|tool_calls_section_begin|>",),
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
        ":0<|tool_call_argument_begin|>",
        "<|tool_call_end|><|tool_calls_section_end|>",
        head=r"functions\.([\w.-]+):\d+\s*<\|tool_call_argument_begin\|>",
    ),
    Calls(  # Mistral
        "[ARGS]",
        ("[TOOL_CALLS]",),
        "[TOOL_CALLS]",
        "[ARGS]",
        head=r"\[TOOL_CALLS\]([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
    ),
    Calls("[TOOL_CALLS]", ("[TOOL_CALLS]",), '[TOOL_CALLS][{"name": "', '", "arguments": ', "}]"),
    Calls(
        "<|tool_call|>", ("<|tool_call|>",), '<|tool_call|>[{"name": "', '", "arguments": ', "}]"
    ),  # Granite 3
    Calls(
        "<tool_call>", ("<tool_call>",), '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"
    ),  # most
    Calls("ipython", ('{"name"',), '{"name": "', '", "parameters": ', "}"),  # Llama 3
]


def reasoning_of(template: str) -> Reasoning | None:
    return next(
        (each for each in REASONINGS if (each.opening if each.noise else each.closing) in template), None
    )


def calls_of(template: str) -> Calls | None:
    return next((each for each in CALLS if each.sign in template), None)


def frames(calls: Calls) -> str:
    """All the text that it may put around names and values."""
    return "".join(
        [
            *calls.starts,
            calls.before,
            calls.between,
            calls.after,
            *(calls.pair or ()),
            _GEMMA_QUOTE,
            "[CALL_ID]<|channel|>",
        ]
    )


def _json_at(text: str, start: int) -> tuple[Any, int]:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    return json.JSONDecoder(strict=False, parse_constant=refuse).raw_decode(
        text, len(text) - len(text[start:].lstrip())
    )


def _from_gemma(text: str) -> str:
    """Its keys have no quotes, and its strings have a token for them."""
    return "".join(
        json.dumps(part) if index % 2 else re.sub(r"([{,]\s*)([^\s{}\[\],:\"]+)\s*:", r'\1"\2":', part)
        for index, part in enumerate(text.split(_GEMMA_QUOTE))
    )


def _value(text: str, schema: Any) -> Any:
    """Of a pair, in which a string has no quotes."""
    is_string = isinstance(schema, dict) and schema.get("type") == "string"
    if is_bare_string(schema):
        return text
    try:
        value, end = _json_at(text, 0)
    except ValueError:
        return {"True": True, "False": False, "None": None}.get(text, text) if not is_string else text
    return text if text[end:].strip() or (is_string and not isinstance(value, str)) else value


def is_bare_string(schema: Any) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type") == "string"
        and schema.keys() <= {"type", "title", "description", "default"}
    )


def _loosely(literal: str) -> str:
    pattern = re.escape(literal).replace("><", r">\s*<").replace("true", "(?:true|false)")
    return pattern.replace("\\\n", "\n?")


def _pairs_at(text: str, start: int, calls: Calls, schema: Json) -> tuple[Json, int]:
    before, between, after = map(_loosely, calls.pair or ())
    pattern, arguments = re.compile(rf'\s*{before}([^<>"]+){between}(.*?){after}', re.DOTALL), {}
    while found := pattern.match(text, start):
        arguments[found[1]] = _value(found[2], schema.get("properties", {}).get(found[1]))
        start = found.end()
    if not text[start:].lstrip().startswith(calls.after.partition("\n")[0]):
        raise ValueError("the call has no end")
    return arguments, start


def _call_at(text: str, found: re.Match[str], calls: Calls, schemas: dict[str, Json]) -> tuple[Any, Any, int]:
    if calls.is_an_object:
        call, end = _json_at(text, found.start())
        arguments = call.get("arguments", call.get("parameters", {}))
        return call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments, end
    if calls.pair:
        return found[1], *_pairs_at(text, found.end(), calls, schemas.get(found[1], {}))
    try:
        return found[1], *_json_at(text, found.end())
    except ValueError:
        end = text.index("<tool_call|>", found.end())
        return found[1], _json_at(_from_gemma(text[found.end() : end]), 0)[0], end


def parse_calls(text: str, calls: Calls, schemas: dict[str, Json]) -> list[tuple[str, Json]]:
    """Names and arguments. There are none unless all are whole, and are calls of known tools."""
    usual = r"\{" if calls.is_an_object else re.escape(calls.before) + r"\s*([\w.-]+)"
    head, parsed, end = re.compile(calls.head or usual), [], 0
    while found := head.search(text, end):
        try:
            name, arguments, end = _call_at(text, found, calls, schemas)
        except (ValueError, RecursionError):
            return []
        if not (isinstance(name, str) and name in schemas and isinstance(arguments, dict)):
            return []
        parsed.append((name, arguments))
    return parsed
