"""Each format's writer, reader and grammar agree, and what is no call stays text."""

import json
import random
import re

import jsonschema
import pytest
import random_schemas
import talkers
from talkers import HELLO, calls_of, tool

import intelgemm as ig
from intelgemm._text.formats import harmony, hermes, known, llama, qwen, think
from intelgemm._text.formats.calls import Call
from intelgemm._text.framing import Framing
from intelgemm._text.marks import Marks
from intelgemm._text.reader import Reader
from intelgemm._text.schemas import Schema

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 3},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "unit": {"type": "string", "enum": ["1", "C"]},
    },
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["days", "unit"],
    "additionalProperties": False,
}
TOOLS = {"get": Schema("get", SCHEMA)}
CALL = Call("get", {"city": "12", "days": [3], "unit": "1"})
TURNS = "{{ tools | tojson if tools }}"
TURNS += "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
JSON_CALL = hermes.HERMES.write([CALL])
every_format = pytest.mark.parametrize("calls", known.CALL_FORMATS, ids=lambda calls: calls.name)
every_cut = pytest.mark.parametrize("step", [1, 3, 1000])


def read(text, step, is_cut=False, tokens=None, **framing):
    """The reasoning, the text and the calls."""
    reader = Reader(Framing(Marks(tokens or {}), **{"tools": TOOLS} | framing))
    parts = [reader.feed(text[at : at + step]) for at in range(0, len(text), step)]
    parts.append(reader.end("", is_cut))
    calls = [call for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


def template_of(calls):
    return f"{{# {' '.join(calls.signs)} #}}{TURNS}"


def tags_of(calls):
    return sorted({*re.findall(r"<[^<>\s=]+>|\[[A-Z_]+\]", " ".join(calls.literals()))})


@every_format
@every_cut
def test_calls_are_read_as_they_are_written(calls, step):
    before = "" if calls in (llama.LLAMA, harmony.CALLS) else "Wait."
    _, text, found = read(f"{before}{calls.write([CALL, CALL])} Done.", step, calls=calls)
    assert (text.split(), found) == ([*before.split(), "Done."], [CALL, CALL])


@every_format
@every_cut
def test_what_is_no_call_of_a_known_tool_is_text(calls, step):
    written = calls.write([CALL]).lstrip()
    for broken in (written.partition("[3]")[0], written.replace("get", "put")):
        for is_cut in (False, True):
            assert read(broken, step, is_cut, calls=calls) == ("", broken, [])


@every_format
@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.thorough
def test_whatever_a_random_model_must_call_fits(calls, has_tokens, tmp_path):
    llm = ig.LLM(talkers.write(tmp_path, template=template_of(calls), special=tags_of(calls) * has_tokens))
    named = {"type": "function", "function": {"name": "put"}}
    ends = {ord(sign): 3 for sign in '"<]},'} | dict.fromkeys(range(258, 288), 3)
    for seed in range(6):
        schema = random_schemas.with_a_value(random.Random(seed))[0] if seed > 3 and has_tokens else SCHEMA
        tools = [tool("get", True, schema), tool("put", True, schema)]
        options = {"temperature": 1, "seed": seed, "logit_bias": ends, "parallel_tool_calls": False}
        answer = llm.generate(
            HELLO, tools=tools, tool_choice=named if seed % 2 else "required", max_tokens=2000, **options
        )
        if schema is SCHEMA or answer.finish_reason != "length":
            assert answer.tool_calls, answer
            ((name, arguments),) = calls_of(answer)
            jsonschema.validate(arguments, schema)
            assert (answer.finish_reason, answer.text, name == "put" or not seed % 2) == (
                "tool_calls",
                "",
                True,
            )


@every_format
def test_a_template_that_writes_no_tools_and_no_calls_is_given_them(calls, tmp_path):
    actor = talkers.Actor(
        tmp_path, template_of(calls).replace("tools | tojson if tools", "''"), tags_of(calls)
    )
    call = {"id": "1", "function": {"name": "get", "arguments": CALL.arguments}}
    actor.say("", [*HELLO, {"role": "assistant", "tool_calls": [call]}], tools=[tool("get", schema=SCHEMA)])
    assert (json.dumps(SCHEMA) in actor.prompt, calls.write([CALL]) in actor.prompt) == (True, True)


@pytest.mark.parametrize("reasoning", known.REASONING_FORMATS, ids=lambda each: each.opening)
@every_cut
def test_reasoning_is_read_as_it_is_written(reasoning, step):
    header = "<|channel|>final <|constrain|>json<|message|>" if reasoning is harmony.REASONING else ""
    got = read(
        f"\n{reasoning.write('Hm.')}{header}Yes <think>.\nNo", step, reasoning=reasoning, stops=("Hm", "\n")
    )
    assert (got[0].strip(), got[1]) == ("Hm.", "Yes <think>.")


@every_cut
def test_a_needless_tag_at_the_start_is_no_text(step):
    assert read("\n</think>\n\nYes.", step, reasoning=think.THINK) == ("", "Yes.", [])
    again = read("<think>\nHm <think>.</think>Yes.", step, reasoning=think.THINK, starts_reasoning=True)
    assert again == ("Hm <think>.", "Yes.", [])


@every_cut
def test_analysis_after_a_remark_is_reasoning(step):
    said = "<|channel|>commentary<|message|>Wait. <|end|><|start|>assistant" + harmony.REASONING.write("Hm.")
    call = '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"days": []}'
    assert read(said + call, step, reasoning=harmony.REASONING, calls=harmony.CALLS) == (
        "Hm.",
        "Wait. ",
        [("get", {"days": []})],
    )


@every_cut
@pytest.mark.parametrize(
    ("text", "calls", "tokens"),
    [
        (f"It says {JSON_CALL} there.", hermes.HERMES, {"<tool_call>": 1}),
        (f"Write `{JSON_CALL}` for that.", hermes.HERMES, {}),
        (f"So:\n```xml\n{JSON_CALL}\n```", hermes.HERMES, {}),
        (f"It says {qwen.QWEN.write([CALL])}", qwen.QWEN, {"<tool_call>": 1}),
        (f"It is {llama.LLAMA.write([CALL])}", llama.LLAMA, {}),
        ('{"name": "get", "age": 3}', llama.LLAMA, {}),
        ('{"name": "get"}', llama.LLAMA, {}),
        (f"- ~~~\n{JSON_CALL}\n~~~", hermes.HERMES, {}),
        (f"````\n```\n{JSON_CALL}", hermes.HERMES, {}),
    ],
    ids=[
        "spelled",
        "a code span",
        "a code block",
        "without its first tag",
        "within text",
        "other JSON",
        "a name",
        "tildes",
        "nested",
    ],
)
def test_a_quoted_call_is_text(text, calls, tokens, step):
    assert read(text, step, tokens=tokens, calls=calls) == ("", text, [])


@pytest.mark.parametrize(
    "before", ["Escape the ` sign. ", "```ls -l``` is it.\n", "See `a`", "```\nx\n```\n"]
)
def test_a_call_after_backticks_is_one(before):
    assert read(before + JSON_CALL, 1, calls=hermes.HERMES) == ("", before, [CALL])


def test_a_held_string_may_hold_its_closing_tag_within_a_line(tmp_path):
    actor, call = (
        talkers.Actor(tmp_path, template_of(qwen.QWEN)),
        Call("act", {"x": "a</parameter>b </parameter> c"}),
    )
    assert calls_of(
        actor.is_free_to_say(qwen.QWEN.write([call]), tools=[tool(strict=True, x={"type": "string"})])
    ) == [call]


def test_an_answer_in_json_that_is_like_a_strict_call_and_does_not_fit_it_is_text(tmp_path):
    actor, said = talkers.Actor(tmp_path, template_of(llama.LLAMA)), '{"name": "act", "parameters": {"x": 1}}'
    answer = actor.say(said, tools=[tool(strict=True, x={"type": "string"})], schema={"type": "object"})
    assert (answer.text, answer.tool_calls) == (said, [])


@every_cut
def test_a_call_in_reasoning_counts_only_if_the_reasoning_is_left_open(step):
    framing = {"calls": hermes.HERMES, "reasoning": think.THINK, "starts_reasoning": True}
    assert read(f"So {JSON_CALL}", step, **framing) == ("So ", "", [CALL])
    assert read(f"So {JSON_CALL}?</think>No.", step, **framing) == (f"So {JSON_CALL}?", "No.", [])
    assert read(f"So {JSON_CALL}", step, is_cut=True, **framing) == (f"So {JSON_CALL}", "", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "90210", "90210"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string"}, '"red"', '"red"'),
        ({"enum": ["red"]}, '"red"', "red"),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": "number"}, "3.10", 3.1),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}, "5", "5"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "array", "uniqueItems": True}, "[1]", [1]),
        ({"type": "string"}, "a </parameter> b", "a </parameter> b"),
        ({"$ref": "#/nowhere"}, "true", True),
    ],
    ids=str,
)
def test_a_bare_value_gets_its_schemas_type(schema, text, value):
    tools = {"get": Schema("get", {"type": "object", "properties": {"k": schema}})}
    ((_, arguments),) = read(qwen.QWEN.write([Call("get", {"k": text})]), 1, calls=qwen.QWEN, tools=tools)[2]
    assert repr(arguments) == repr({"k": value})
