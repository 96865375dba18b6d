"""How each family of models writes its reasoning and its tool calls. Its template shows which way it has."""

import json
import re
from dataclasses import dataclass
from typing import Any

from intelgemm._base.checks import Json


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    noise: tuple[str, ...] = ()  # frames that mean nothing. The first must come before an answer


@dataclass(eq=False)
class Calls:
    """A call is `before`, the name, `between`, the arguments and `after`. The arguments are JSON or pairs."""

    sign: str  # that its template holds
    before: str
    between: str
    after: str = ""
    pair: tuple[str, str, str] | None = None  # before the key, before the value, and after it
    head: str = ""  # a pattern for all before the arguments, if a model may write it otherwise
    starts: tuple[str, ...] = ()  # any of these begins the calls; by default the sign

    def __post_init__(self) -> None:
        self.starts = self.starts or (self.sign,)

    @property
    def is_an_object(self) -> bool:
        """The name is in the JSON too."""
        return self.before.endswith('{"name": "')


def _deepseek(text: str) -> str:
    return text.replace("|", "\uff5c").replace("~", "\u2581")


_R1_CALLS, _R1_CALL, _R1_SEP = map(_deepseek, ("<|tool~calls~begin|>", "<|tool~call~begin|>", "<|tool~sep|>"))
_R1_END, _DSML = _deepseek("<|tool~call~end|><|tool~calls~end|>"), _deepseek("|DSML|")
_GEMMA_QUOTE = '<|"|>'

# The first whose sign or closing a template holds is its format.
_HARMONY = "<|channel|>final<|message|>", "<|start|>assistant", "<|channel|>commentary<|message|>", "<|end|>"
REASONINGS = [
    Reasoning("<|channel|>analysis<|message|>", "<|end|>", _HARMONY),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("<think>", "</think>"),
    Reasoning("[THINK]", "[/THINK]"),
]
_OBJECT, _ARGUMENTS, _NAME = '{"name": "', '", "arguments": ', r"([\w.-]+)"
_GPT_OSS = Calls("<|channel|>", "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>")
_GPT_OSS.starts = "<|channel|>commentary to=", "<|channel|>analysis to=", " to=functions."
_GPT_OSS.head = rf"to=functions\.{_NAME}[^{{]*<\|message\|>"
_GEMMA = Calls("<|tool_call>", "<|tool_call>call:", "", "<tool_call|>")
_QWEN = Calls("<parameter=", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>")
_QWEN.starts, _QWEN.head = ("<tool_call>", "<function="), f"<function={_NAME}>"
_QWEN.pair = "<parameter=", ">\n", "\n</parameter>\n"
_GLM = Calls("<arg_key>", "<tool_call>", "", "</tool_call>")
_GLM.starts, _GLM.pair = ("<tool_call>",), ("<arg_key>", "</arg_key><arg_value>", "</arg_value>")
_MINIMAX = Calls("<minimax:tool_call>", '<minimax:tool_call>\n<invoke name="', '">\n')
_MINIMAX.after, _MINIMAX.head = "</invoke>\n</minimax:tool_call>", f'<invoke name="{_NAME}">'
_MINIMAX.pair = '<parameter name="', '">', "</parameter>\n"
_V32 = Calls(_DSML, f'<{_DSML}function_calls>\n<{_DSML}invoke name="', '">\n', head=f'invoke name="{_NAME}">')
_V32.starts, _V32.after = (f"<{_DSML}function_calls>",), f"</{_DSML}invoke>\n</{_DSML}function_calls>"
_V32.pair = f'<{_DSML}parameter name="', '" string="true">', f"</{_DSML}parameter>\n"
_R1 = Calls(f"{_R1_SEP}' + tool['function']['name'] + '\\n", f"{_R1_CALLS}{_R1_CALL}function{_R1_SEP}", "")
_R1.starts, _R1.between, _R1.after = (_R1_CALLS,), "\n```json\n", f"\n```{_R1_END}"
_R1.head = rf"{_R1_SEP}{_NAME}\s*```json"
_V31 = Calls(_R1_CALLS, _R1_CALLS + _R1_CALL, _R1_SEP, _R1_END, head=_NAME + _R1_SEP)
_SECTION = "<|tool_calls_section_begin|>"
_KIMI = Calls(_SECTION, f"{_SECTION}<|tool_call_begin|>functions.", ":0<|tool_call_argument_begin|>")
_KIMI.after = "<|tool_call_end|><|tool_calls_section_end|>"
_KIMI.head = rf"functions\.{_NAME}:\d+\s*<\|tool_call_argument_begin\|>"
_MISTRAL = Calls("[ARGS]", "[TOOL_CALLS]", "[ARGS]", starts=("[TOOL_CALLS]",))
_MISTRAL.head = rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]"
_OLDER_MISTRAL = Calls("[TOOL_CALLS]", f"[TOOL_CALLS][{_OBJECT}", _ARGUMENTS, "}]")
_GRANITE_3 = Calls("<|tool_call|>", f"<|tool_call|>[{_OBJECT}", _ARGUMENTS, "}]")
_USUAL = Calls("<tool_call>", f"<tool_call>\n{_OBJECT}", _ARGUMENTS, "}\n</tool_call>")
_LLAMA = Calls("ipython", _OBJECT, '", "parameters": ', "}", starts=('{"name"',))
CALLS = [_GPT_OSS, _GEMMA, _QWEN, _GLM, _MINIMAX, _V32, _R1, _V31, _KIMI, _MISTRAL, _OLDER_MISTRAL]
CALLS += [_GRANITE_3, _USUAL, _LLAMA]


def reasoning_of(template: str) -> Reasoning | None:
    return next((one for one in REASONINGS if (one.opening if one.noise else one.closing) in template), None)


def calls_of(template: str) -> Calls | None:
    return next((each for each in CALLS if each.sign in template), None)


def frames(calls: Calls) -> str:
    """All the text that it may put around names and values."""
    own = *calls.starts, calls.before, calls.between, calls.after, *(calls.pair or ())
    return "".join(own) + _GEMMA_QUOTE + "[CALL_ID]<|channel|>"


def _json_at(text: str, start: int) -> tuple[Any, int]:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    decoder = json.JSONDecoder(strict=False, parse_constant=refuse)
    return decoder.raw_decode(text, len(text) - len(text[start:].lstrip()))


def _from_gemma(text: str) -> str:
    """Its keys have no quotes, and its strings have a token for them."""
    key, parts = re.compile(r"([{,]\s*)([^\s{}\[\],:\"]+)\s*:"), enumerate(text.split(_GEMMA_QUOTE))
    return "".join(json.dumps(part) if index % 2 else key.sub(r'\1"\2":', part) for index, part in parts)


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
    is_string = isinstance(schema, dict) and schema.get("type") == "string"
    return is_string and schema.keys() <= {"type", "title", "description", "default"}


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
