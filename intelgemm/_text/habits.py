"""Finds out how a template takes an assistant's earlier calls, by trying it on probes."""

from dataclasses import replace

from intelgemm._text.messages import Message
from intelgemm._text.probes import PROBE_KEY, probe_round, probe_word
from intelgemm._text.rendering import Chat, Habits, Renderer
from intelgemm._text.schemas import Schema
from intelgemm._text.template import TemplateError
from intelgemm._text.tools import Tool

_FIRST_VALUE = probe_word("value0")
_THOUGHT = probe_word("thought")


def habits_of(renderer: Renderer) -> Habits:
    habits = _habits_for_one_call(renderer)
    if habits.writes_calls and not _opens_a_second_block(renderer, habits):
        habits = Habits(writes_calls=False)
    if habits.writes_calls:
        habits = replace(
            habits,
            writes_parallel_calls=probe_word("value1") in _tried(renderer, habits, probe_round(0, 1)),
            writes_remarks=_writes_remarks(renderer, habits),
        )
    return replace(habits, takes_reasoning_as_content=_takes_reasoning_as_content(renderer, habits))


def _tried(renderer: Renderer, habits: Habits, messages: list[Message]) -> str:
    """The text of these messages with one tool, or nothing if the template fails on them."""
    parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}}
    function = {"name": "tool", "description": "A tool.", "parameters": parameters}
    try:
        return renderer.render(Chat(messages, [Tool(function, Schema("a probe", parameters))]), habits)
    except TemplateError:
        return ""


def _habits_for_one_call(renderer: Renderer) -> Habits:
    """The forms of arguments and of missing content with which the template writes a call rightly."""
    words = [_FIRST_VALUE, probe_word("name0")] if renderer.calls else [_FIRST_VALUE]
    for as_text in (False, True):
        lengths: dict[Habits, int] = {}
        for no_content in ("", None):
            habits = Habits(takes_text_arguments=as_text, no_content=no_content)
            text = _tried(renderer, habits, probe_round(0))
            is_pythons_repr = f"'{PROBE_KEY}'" in text
            is_json_in_json = f'\\"{PROBE_KEY}' in text
            if all(word in text for word in words) and not (is_pythons_repr or is_json_in_json):
                lengths[habits] = len(text)
        if lengths:  # with the longer, it may write an empty turn or "None"
            return min(lengths, key=lengths.__getitem__)
    return Habits(writes_calls=False)


def _opens_a_second_block(renderer: Renderer, habits: Habits) -> bool:
    """Some templates write the opening only before the first block of a chat."""
    if not renderer.calls:
        return True
    beginnings = renderer.calls.beginnings()
    one_round = _tried(renderer, habits, probe_round(0))
    two_rounds = _tried(renderer, habits, [*probe_round(0), Message("assistant", "Done."), *probe_round(1)])
    return sum(map(two_rounds.count, beginnings)) > sum(map(one_round.count, beginnings))


def _writes_remarks(renderer: Renderer, habits: Habits) -> bool:
    """Whether a remark stands before its call, both in the last round and in an earlier one."""
    remark = probe_word("remark")
    as_last = probe_round(0, content=remark, reasoning=_THOUGHT)
    as_earlier = [*as_last, Message("assistant", "Done."), Message("user", "Thanks.")]
    texts = [_tried(renderer, habits, messages) for messages in (as_last, as_earlier)]
    return all(remark in text.rpartition(_FIRST_VALUE)[0] for text in texts)


def _takes_reasoning_as_content(renderer: Renderer, habits: Habits) -> bool:
    """Whether it has no place for the reasoning before a call, and shows it if it is part of the content."""
    shows_calls = habits.writes_calls or renderer.calls is not None
    if not (renderer.reasoning and habits.writes_remarks and shows_calls):
        return False
    messages = probe_round(0, reasoning=_THOUGHT)
    text = _tried(renderer, habits, messages)
    before_the_call = text.rpartition(probe_word("user"))[2].partition(_FIRST_VALUE)[0]
    if _THOUGHT in text or renderer.reasoning.closing in before_the_call:
        return False
    return _THOUGHT in _tried(renderer, replace(habits, takes_reasoning_as_content=True), messages)
