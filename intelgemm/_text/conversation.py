"""Gets every message, tool and earlier call into a prompt, whatever its template skips.

A template is tried on probes. What it leaves out is given in another form, or written in the model's own
format. What is still missing then is refused by name.
"""

import json
from dataclasses import replace

from intelgemm._base.objects import once
from intelgemm._text.formats.notations import Hide
from intelgemm._text.habits import habits_of
from intelgemm._text.hiding import NOTHING_HIDDEN, Hiding
from intelgemm._text.messages import Message
from intelgemm._text.probes import PROBE_KEY, PROBE_WORD, probe_message, probe_tool, probe_word
from intelgemm._text.rendering import INSTRUCTING_ROLES, Chat, Habits, Instructions, Listing, Renderer
from intelgemm._text.template import TemplateError

_TOOL_NAME = probe_word("tool")


def _probe_of(chat: Chat) -> Chat:
    """A probe with the same messages, and the first of its tools."""
    messages = [probe_message(index, message) for index, message in enumerate(chat.messages)]
    tools = [replace(tool, function=tool.function | {"name": _TOOL_NAME}) for tool in chat.tools[:1]]
    return replace(chat, messages=messages, tools=tools)


def _require_all_shown(probe: Chat, text: str) -> None:
    shown = set(PROBE_WORD.findall(text))
    if probe.tools and _TOOL_NAME not in shown:
        raise TemplateError("tools are refused, since this model's chat template leaves them out")
    leaves_out = "the model's chat template leaves out"
    for index, message in enumerate(probe.messages):
        if message.content and message.content not in shown:
            raise TemplateError(f"{leaves_out} messages[{index}], of role {message.role}")
        if not shown.issuperset(call.arguments[PROBE_KEY] for call in message.calls):
            raise TemplateError(f"{leaves_out} the tool_calls of messages[{index}]")


class Conversations:
    """Fits chats to one template, and renders them."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    @once
    def _habits(self) -> Habits:
        return habits_of(self._renderer)

    def render(self, chat: Chat, hide: Hide = str, hiding: Hiding = NOTHING_HIDDEN) -> str:
        """The chat's text. `hide` is applied to each text of the user's."""
        has_calls = any(message.calls for message in chat.messages)
        return self._renderer.render(chat, self._habits if has_calls else Habits(), hide, hiding)

    def tried(self, chat: Chat) -> str:
        """The chat's text, or nothing if the template fails on it."""
        try:
            return self.render(chat)
        except TemplateError:
            return ""

    def fitted(self, chat: Chat) -> Chat:
        """The first arrangement of the chat under which nothing is left out."""
        if chat.tools:
            chat = replace(chat, listing=self._listing_for(chat))
            chat = self._with_a_first_question(chat)
        probe = _probe_of(chat)
        has_instructions = any(message.role in INSTRUCTING_ROLES for message in chat.messages)
        has_our_text = chat.has_our_listing or chat.advice
        places = list(Instructions) if has_instructions or has_our_text else [Instructions.IN_PLACE]
        problems = []
        for where in places:
            try:
                _require_all_shown(probe, self.render(replace(probe, instructions=where)))
                return replace(chat, instructions=where)
            except TemplateError as error:
                problems.append(error)
        raise problems[0]

    def _listing_for(self, chat: Chat) -> Listing:
        tools = [probe_tool(index, tool) for index, tool in enumerate(chat.tools)]
        wanted = set(PROBE_WORD.findall(json.dumps([tool.function for tool in tools])))
        for listing in (Listing.TEMPLATE, Listing.TEMPLATE_WITH_DEFAULTS):
            text = self.tried(Chat([Message("user", "?")], tools, chat.variables, listing))
            if not text:
                continue
            shown = set(PROBE_WORD.findall(text))
            if shown >= wanted:
                return listing
            return Listing.BOTH if shown else Listing.OURS
        return Listing.OURS

    def _with_a_first_question(self, chat: Chat) -> Chat:
        """Puts an empty question before an assistant's greeting, if the template would take that for one.

        Such a template puts the tools into the first message, whatever its role.
        """
        first = next((at for at, each in enumerate(chat.messages) if each.role not in INSTRUCTING_ROLES), 0)
        if chat.messages[first].role != "assistant":
            return chat
        as_question = self.tried(replace(chat, messages=[Message("user", "?")], continues=False))
        as_greeting = self.tried(replace(chat, messages=[Message("assistant", "?")], continues=False))
        if as_question != as_greeting:
            return chat
        return replace(chat, messages=[*chat.messages[:first], Message("user", ""), *chat.messages[first:]])
