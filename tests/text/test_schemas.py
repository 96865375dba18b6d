"""A schema rules out all that does not fit it, and nothing else."""

import json
import random

import jsonschema
import pytest
import random_schemas
import talkers
from talkers import HELLO, calls_of, tool

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
PAIR = {
    "type": "object",
    "properties": {"a": WHOLE, "b": TEXT},
    "required": ["a"],
    "additionalProperties": False,
}
TREE = {"type": "object", "properties": {"next": {"$ref": "#"}}, "additionalProperties": False}
KINDS = {
    "oneOf": [
        {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]} for kind in "ab"
    ]
}
BOTH = {"allOf": [{"properties": {"a": {"minimum": 3}}}, PAIR]}
LONG = 1234567890123456789


@pytest.fixture(scope="module", params=[True, False], ids=["tags are tokens", "tags are text"])
def actor(request, tmp_path_factory):
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"] * request.param
    return talkers.Actor(tmp_path_factory.mktemp("model"), talkers.TEMPLATE, tags, plain=["<b>", '"}\n'])


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (TEXT, r'"Z\u00fcrich \ud83d\ude42 \/ <b>"'),
        (TEXT | {"maxLength": 2}, r'"\u00FC\ud83d\ude42"'),
        (TEXT | {"pattern": "^Z[^0-9]+$"}, r'"Z\u00fcrich"'),
        (TEXT | {"pattern": r"^\p{L}+$"}, '"Zürich"'),
        (TEXT | {"pattern": "^a$|c"}, '"bcd"'),
        (TEXT | {"format": "path"}, '"/a b"'),
        (TEXT | {"format": "email"}, '"a@b.example"'),
        (TEXT | {"format": "email", "pattern": "^a"}, '"ab@c.example"'),
        ({"enum": ["Zürich", "Zug"]}, r'"Z\u00fcrich"'),
        ({"const": LONG}, str(LONG)),
        (WHOLE | {"maximum": 2**63 - 1}, str(LONG)),
        (PAIR, '{"b":"x","a":1}'),
        (PAIR, '{\n    "a": 1,\n    "b": "x"\n}'),
        (TREE, '{"next": {"next": {}}}'),
        (KINDS, '{"other": 1, "kind": "b"}'),
        (BOTH, '{"b": "", "a": 3}'),
        ({"type": "array", "prefixItems": [WHOLE, TEXT], "items": False}, '[1, "a"]'),
        ({"type": "object", "maxProperties": 1}, r'{"a": "\u00fc"}'),
        (
            {"type": "object", "required": [f"k{at}" for at in range(70)]},
            json.dumps({f"k{at}": 0 for at in range(70)}),
        ),
        ({"type": "array", "prefixItems": [True] * 9000}, "[]"),  # compiling it takes more than a usual stack
        (TEXT | {"pattern": r"^[\p{L} ]+$"}, r'"Z\u00fcrich"'),
        (TEXT | {"pattern": r"^a\sb$"}, '"a\u00a0b"'),
        (TEXT | {"format": "date", "pattern": "^2"}, '"2024-02-29"'),
        (TEXT, '"a <think> b"'),
        (TEXT | {"nullable": True, "maxLength": 2**53}, "null"),
        ({"type": "number", "minimum": 0}, "2.5e-05"),
        ({"type": "number", "exclusiveMinimum": -1, "maximum": 1.7976931348623157e308}, "6E+23"),
        ({"type": "array", "items": [WHOLE, TEXT], "uniqueItems": False}, '[1, "a", null]'),
        ({"type": "object", "propertyNames": TEXT, "minProperties": 1}, '{"b": 1, "a": 2}'),
        ({"anyOf": [{"not": {}}, TEXT]}, '"a"'),
        (
            {
                "oneOf": [{"properties": {"k": {"const": k}}} for k in "ab"],
                "discriminator": {"propertyName": "k"},
            },
            '{"k": "b"}',
        ),
        ({"patternProperties": {"^x": TEXT}, "type": "object"}, '{\n  "xa": "Z\\u00fcrich"\n}'),
        ({"const": {"a": [1, 2]}}, '{"a":[1,2]}'),
        (True, "[null, -1.5e3, {}]"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_fits_gets_through(actor, schema, text):
    assert actor.is_free_to_say(text, schema=schema).text == text


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (TEXT | {"maxLength": 1}, '"ab"'),
        (TEXT | {"pattern": r"^\d$"}, '"\u0663"'),
        (TEXT | {"pattern": "^[a-z]+$"}, r'"\u00fc"'),
        (TEXT, r'"\ud83d"'),
        ({"const": LONG}, str(LONG + 1)),
        (WHOLE | {"maximum": LONG}, str(LONG + 1)),
        ({"type": "integer", "enum": [1, "a"]}, '"a"'),
        (PAIR, '{"b": "x"}'),
        (PAIR, '{"a": 1, "a": 2}'),
        (PAIR, '{"a": 1,}'),
        ({"type": "object", "properties": {"é": WHOLE}}, r'{"\u00E9": "x"}'),
        ({"type": "number", "maximum": 0.03}, "3.5e-2"),
        ({"type": "number", "minimum": 0}, "-1e-9"),
        ({"enum": ["a", "b"], "pattern": "^a"}, '"b"'),
        ({"enum": [2, 3], "multipleOf": 2}, "3"),
        (TEXT | {"format": "date", "pattern": "^2"}, '"2023-02-29"'),
        (TEXT | {"format": "email", "pattern": "^a"}, '"a"'),
        (TEXT | {"format": "email", "pattern": "^a"}, '"b@c.example"'),
        ({"type": "object", "minProperties": 1}, "{}"),
        ({"type": "object", "maxProperties": 1}, '{"a": 1, "b": 2}'),
        ({"type": "object", "patternProperties": {"^x": TEXT}}, "{" + "\n" * 200 + "}"),
        (BOTH, '{"a": 2}'),
        ({"type": "array", "minItems": 2}, "[1]"),
        (PAIR, '{"a":' + "\n" * 50 + "1}"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_does_not_fit_is_ruled_out(actor, schema, text):
    script = actor.learn(text)
    answer = actor.say(text, schema=schema)
    assert answer.tokens[: len(script)] != script or answer.text != text
    if answer.finish_reason == "stop":
        jsonschema.validate(json.loads(answer.text), schema)


def test_random_values_get_through(actor):
    for seed in range(60):
        schema, value = random_schemas.with_a_value(random.Random(seed))
        text = json.dumps(value, ensure_ascii=seed % 2, indent=[None, 2, None][seed % 3])
        assert actor.is_free_to_say(text.replace('"}\n', '"} '), schema=schema), (text, schema)


@pytest.mark.parametrize("is_opened", [True, False])
def test_a_schema_leaves_the_reasoning_free(actor, is_opened):
    said = ("" if is_opened else "<think>") + 'Is it {"a": <b>?</think>\n\n{"a": 1}'
    answer = actor.is_free_to_say(said, schema=PAIR, stop="a", chat_template_kwargs={"think": is_opened})
    assert (answer.reasoning, answer.text) == ('Is it {"a": <b>?', '{"a": 1}')


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TOOLS = [
    tool("held", True, PAIR),
    tool("free", schema={"properties": {"a": {"type": "array", "uniqueItems": True}}}),
]
HELD, FREE = call("held", '{"a": 1}'), call("free", '{"a": "anything"}')


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_each_of_several_calls_is_as_strict_as_its_tool(actor, choice):
    answer = actor.is_free_to_say(f"{HELD}\n{FREE}\n{HELD}", tools=TOOLS, tool_choice=choice)
    assert [name for name, _ in calls_of(answer)] == ["held", "free", "held"]
    answer = actor.say(FREE + call("held", '{"a": "1"}'), tools=TOOLS, tool_choice=choice)
    assert all(name == "free" or type(arguments["a"]) is int for name, arguments in calls_of(answer))
    assert '"1"' not in answer.text


def test_text_goes_on_after_a_strict_call(actor):
    answer = actor.is_free_to_say(f"So. {HELD} Done.", tools=TOOLS)
    assert (answer.text.split(), calls_of(answer)) == (["So.", "Done."], [("held", {"a": 1})])


def test_without_parallel_calls_the_answer_ends_with_the_first(actor):
    answer = actor.say(FREE + HELD, tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(answer), answer.text) == ([("free", {"a": "anything"})], "")
    assert len(answer.tokens) <= len(actor.learn(FREE))


def test_tools_may_go_with_a_schema(actor):
    assert actor.is_free_to_say('{"a": 2}', tools=TOOLS, schema=PAIR).text == '{"a": 2}'
    assert calls_of(actor.is_free_to_say(HELD, tools=TOOLS, schema=PAIR)) == [("held", {"a": 1})]
    assert not actor.is_free_to_say("Hello", tools=TOOLS, schema=PAIR)


def test_a_strict_call_in_open_reasoning_counts_only_if_it_fits(actor):
    options = {"tools": TOOLS, "chat_template_kwargs": {"think": True}}
    assert calls_of(actor.say(f"So {HELD}", **options)) == [("held", {"a": 1})]
    wrong = call("held", '{"a": "1"}')
    assert (answer := actor.say(wrong, **options)).reasoning == wrong
    assert answer.tool_calls == []


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "https://site.example/a"}, r"\$ref must start with #"),
        ({"$ref": "#/nowhere"}, "names nothing"),
        ({"$ref": "#"}, "schema"),
        ({"type": "string", "pattern": "(?=a)"}, "look"),
        ({"type": "string", "pattern": 3}, "schema"),
        ({"enum": 3}, "schema"),
        ({"required": "a"}, "schema"),
        ({"allOf": [{"anyOf": [{"minimum": at}, {"maximum": -at}]} for at in range(40)]}, "schema"),
        (json.loads('{"items":' * 150 + "{}" + "}" * 150), "nested too deeply"),
        ({"pattern": "a" * 5000}, "up to 4096 characters"),
        (False, "schema"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused(actor, schema, cause):
    with pytest.raises(ValueError, match=cause):
        actor.llm.generate(HELLO, schema=schema)


def test_a_refused_tool_is_named(actor):
    with pytest.raises(ValueError, match="strict tool retag"):
        actor.llm.generate(HELLO, tools=[tool("retag", True, tags={"type": "array", "uniqueItems": True})])
