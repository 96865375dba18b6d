"""Each family's tool calls and reasoning: reading them, and forcing a call."""

import json
import re

import jsonschema
import pytest
import talkers

import intelgemm as ig
from intelgemm._text import formats
from intelgemm._text.splitting import Framing, Splitter

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "unit": {"type": "string", "enum": ["1", "C"]},
    },
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["days", "unit"],
    "additionalProperties": False,
}
ARGUMENTS = {"city": "12", "days": [3]}
JSON = json.dumps(ARGUMENTS)


def deepseek(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


# Each stands for its family's template too.
CALLS = {
    "hermes": f'<tool_call>\n{{"arguments": {JSON}, "name": "get"}}\n</tool_call>\n',
    "qwen3.5": "<tool_call>\n<function=get>\n<parameter=city>\n12\n</parameter>\n"
    "<parameter=days>\n[3]\n</parameter>\n</function>\n</tool_call>\n",
    "glm": "<tool_call>get\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>"
    "<arg_value>[3]</arg_value>\n</tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="get">\n<parameter name="city">12</parameter>\n'
    '<parameter name="days">[3]</parameter>\n</invoke>\n</minimax:tool_call>',
    "deepseek v3.2": deepseek(
        '<|DSML|function_calls>\n<|DSML|invoke name="get">\n<|DSML|parameter name="city" string="true">12'
        '</|DSML|parameter>\n<|DSML|parameter name="days" string="false">[3]</|DSML|parameter>\n'
        "</|DSML|invoke>"
    ),
    "deepseek v3.1": deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>get<|tool~sep|>{JSON}<|tool~call~end|>"
    ),
    "deepseek r1": deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>get\n```json\n{JSON}\n```"
    ),
    "kimi": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.get:0"
    f"<|tool_call_argument_begin|>{JSON}",
    "mistral": f"[TOOL_CALLS]get[CALL_ID]abcdefgh1[ARGS]{JSON}",
    "mistral nemo": f'[TOOL_CALLS][{{"name": "get", "arguments": {JSON}}}]',
    "granite 3": f'<|tool_call|>[{{"name": "get", "arguments": {JSON}}}]',
    "gemma4": '<|tool_call>call:get{city:<|"|>12<|"|>,days:[3]}<tool_call|>',
    "llama3": f'{{"name": "get", "parameters": {JSON}}}',
    "gpt-oss": f"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{JSON}",
}
TEMPLATES = CALLS | {
    "llama3": "ipython",
    "deepseek r1": deepseek("<|tool~sep|>' + tool['function']['name'] + '\\n"),
}


def split(text, step, **framing):
    splitter, parts = Splitter(Framing(**framing), False), {"text": "", "reasoning": ""}
    for at in range(0, len(text), step):
        for part, more in splitter.feed(text[at : at + step], at + step >= len(text)).items():
            parts[part] += more
    calls, rest = splitter.end()
    return parts["reasoning"], parts["text"] + rest, calls


def test_every_format_has_a_case():
    assert {formats.calls_of(each) for each in TEMPLATES.values()} == set(formats.CALLS)


@pytest.mark.parametrize("family", CALLS)
@pytest.mark.parametrize("step", [1, 1000])
def test_calls_are_read(family, step):
    framing = {"calls": formats.calls_of(TEMPLATES[family]), "tools": {"get": SCHEMA}}
    assert split("Wait." + 2 * CALLS[family], step, **framing) == ("", "Wait.", 2 * [("get", ARGUMENTS)])
    for broken in (CALLS[family].partition("[3]")[0], CALLS[family].replace("get", "put")):
        assert split(broken, step, **framing) == ("", broken, [])


@pytest.mark.parametrize("family", CALLS)
def test_a_required_call_is_valid(family, tmp_path):
    """The model is random, and its frames are special tokens."""
    special = sorted(set(re.findall(r"<[^<>\s=\"]+>|\[[A-Z_]+\]", CALLS[family])))
    template = f"{{# {TEMPLATES[family]} #}}{{{{ tools | tojson }}}}"
    llm = ig.LLM(talkers.write(tmp_path, template=template, special=special))
    tools = [
        {"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("get", "put")
    ]
    for seed, choice in enumerate(
        ["required", "required", {"type": "function", "function": {"name": "put"}}]
    ):
        ends = {ord('"'): 3, ord("<"): 3}
        answer = llm.generate(
            talkers.HELLO, tools=tools, tool_choice=choice, temperature=1, seed=seed, logit_bias=ends
        )
        (call,) = answer.tool_calls
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
        assert (answer.finish_reason, answer.text) == ("tool_calls", "")
    assert call["function"]["name"] == "put"


@pytest.mark.parametrize(
    "text",
    [
        "<think>\nHm.</think>\n\nYes <think>.",
        "<|channel>thought\nHm.<channel|>Yes <think>.",
        "[THINK]Hm.[/THINK]Yes <think>.",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes <think>.",
    ],
)
@pytest.mark.parametrize("step", [1, 1000])
def test_reasoning_is_read(text, step):
    assert split(text, step, reasoning=formats.reasoning_of(text), stops=("Hm",)) == (
        "Hm.",
        "Yes <think>.",
        [],
    )
