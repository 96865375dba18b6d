"""A call's arguments come as they are written, in every format, and add up to the whole call's."""

import json

import pytest

from intelgemm._text.call_parts import CallCutter
from intelgemm._text.formats import known
from intelgemm._text.formats.calls import Call
from intelgemm._text.formats.notations import to_json
from intelgemm._text.framing import Framing
from intelgemm._text.marks import Marks
from intelgemm._text.reader import Reader
from intelgemm._text.schemas import Schema

PROPERTIES = {"count": {"type": "number"}, "text": {"type": "string"}, "tags": {"type": "array"}}
TOOLS = {"write": Schema("write", {"type": "object", "properties": PROPERTIES})}
TEXT = 'She said "é\\\n🙂" and </p> then the end of a long line.\n'
CALL = Call("write", {"count": 12.5, "text": TEXT, "tags": ["a", 10, {"b": None}]})
every_format = pytest.mark.parametrize("calls", known.CALL_FORMATS, ids=lambda calls: calls.name)


def parts_of(calls, text, step=1, is_cut=False):
    framing = Framing(Marks({}), calls=calls, tools=TOOLS)
    reader = Reader(framing)
    cutter = CallCutter(reader, framing, streams=True)
    parts = [
        each for at in range(0, len(text), step) for each in cutter.parts(reader.feed(text[at : at + step]))
    ]
    return parts + cutter.parts(reader.end("", is_cut))


def joined(parts):
    """Each call's arguments and last state."""
    calls = {}
    for part in parts:
        calls[part.id] = calls.get(part.id, [""])[0] + part.arguments, part.state
    return list(calls.values())


@every_format
@pytest.mark.parametrize("step", [1, 7, 1000])
def test_the_parts_add_up(calls, step):
    parts = parts_of(calls, calls.write([CALL, CALL]), step)
    assert joined(parts) == [(to_json(CALL.arguments), "whole")] * 2


@every_format
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_string_comes_before_its_end_and_a_broken_call_is_never_json(calls, is_cut):
    ((arguments, state),) = joined(parts_of(calls, calls.write([CALL]).partition("line.")[0], is_cut=is_cut))
    assert (state, "</p> then" in arguments) == ("broken", True)
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


def test_escapes_and_numbers_are_given_as_in_the_whole_call():
    text = (
        '<tool_call>{"name":"write","arguments":{"count":1e2,"text":"a\\ud83d\\ude42\\u00e9\nb"}}</tool_call>'
    )
    hermes = known.call_format("<tool_call>", ())
    assert joined(parts_of(hermes, text)) == [('{"count": 100.0, "text": "a🙂é\\nb"}', "whole")]


def test_a_value_that_turns_out_to_be_another_is_given_again():
    text = '<tool_call>{"name": "write", "arguments": {"text": "first", "text": "second"}}</tool_call>'
    ((arguments, state),) = joined(parts_of(known.call_format("<tool_call>", ()), text))
    assert (json.loads(arguments), state) == ({"text": "second"}, "whole")
