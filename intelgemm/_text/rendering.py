"""Turns a chat into a template's variables, and writes for it what it cannot write itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from secrets import token_hex

from intelgemm._base.checks import Json
from intelgemm._base.objects import once
from intelgemm._text.formats.calls import Call, CallFormat, listing
from intelgemm._text.formats.notations import Hide, to_json
from intelgemm._text.formats.reasoning import ReasoningFormat
from intelgemm._text.hiding import NOTHING_HIDDEN, Hiding, translated
from intelgemm._text.messages import REASONING_KEYS, Message, ToolCall
from intelgemm._text.probes import probe_word
from intelgemm._text.template import Template, TemplateError
from intelgemm._text.tools import Tool

INSTRUCTING_ROLES = "system", "developer"
_END_OF_PROMPT = "thepromptendshere"
_LONGEST_HEAD = 80  # from the beginning of a block to its first name


class Listing(Enum):
    """Who tells the model about its tools."""

    TEMPLATE = auto()
    TEMPLATE_WITH_DEFAULTS = auto()  # it fails on a tool without a description or parameters
    BOTH = auto()  # it leaves out a part of them
    OURS = auto()


class Instructions(Enum):
    """Where system messages go."""

    IN_PLACE = auto()
    FIRST = auto()
    IN_THE_QUESTION = auto()


@dataclass(frozen=True)
class Habits:
    """How a template takes an assistant's earlier calls."""

    writes_calls: bool = True
    takes_text_arguments: bool = False
    no_content: str | None = ""  # for a message that has only calls
    writes_parallel_calls: bool = True
    writes_remarks: bool = True  # the text that goes with a call
    takes_reasoning_as_content: bool = False


@dataclass(frozen=True)
class Chat:
    """All that a template is given."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    variables: Json = field(default_factory=dict)
    listing: Listing = Listing.TEMPLATE
    instructions: Instructions = Instructions.IN_PLACE
    advice: str = ""  # of our own, which goes after the instructions
    continues: bool = False  # the prompt ends within the last message

    @property
    def has_our_listing(self) -> bool:
        return self.listing in (Listing.BOTH, Listing.OURS)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _rounds(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it in the order of its calls, as templates pair them."""
    index = 0
    while index < len(messages):
        message = messages[index]
        end = index + 1
        while message.calls and end < len(messages) and messages[end].role == "tool":
            end += 1
        places: dict[str | None, int] = {call.id: place for place, call in enumerate(message.calls)}
        results = messages[index + 1 : end]
        yield message, sorted(results, key=lambda result: places.get(result.call_id, len(places)))
        index = end


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call a message, which its result follows."""
    for message, results in _rounds(messages):
        yield replace(message, calls=message.calls[:1])
        for call in message.calls[1:]:
            is_an_earlier_calls = bool(results) and results[0].call_id not in (call.id, None)
            if is_an_earlier_calls or len(results) > 1:
                yield results.pop(0)
            yield Message("assistant", "", calls=(call,))
        yield from results


def _with_ids_for(calls: CallFormat, messages: Sequence[Message]) -> Iterator[Message]:
    """Gives calls and their results ids that the format takes."""
    count = 0
    new_ids: dict[str | None, str] = {}
    for message in messages:
        renamed = []
        for call in message.calls:
            new_ids[call.id] = calls.id_in_prompt(call.name, count, call.id)
            renamed.append(replace(call, id=new_ids[call.id]))
            count += 1
        yield replace(message, calls=tuple(renamed), call_id=new_ids.get(message.call_id, message.call_id))


def _with_instructions(entries: list[Json], where: Instructions, our_text: str) -> list[Json]:
    """Moves the instructions to where they go, and puts our own text after the first."""
    if where is Instructions.IN_PLACE:
        moved = [entry for entry in entries[:1] if entry["role"] in INSTRUCTING_ROLES]
        others = entries[len(moved) :]
    else:
        moved = [entry for entry in entries if entry["role"] in INSTRUCTING_ROLES]
        others = [entry for entry in entries if entry["role"] not in INSTRUCTING_ROLES]
    if not (moved or our_text):
        return entries
    text = _joined(*(entry["content"] for entry in moved), our_text)
    if where is not Instructions.IN_THE_QUESTION:
        first = moved[0] if moved else {"role": "system"}
        return [first | {"content": text}, *others]
    if others and others[0]["role"] == "user":
        return [others[0] | {"content": _joined(text, others[0]["content"])}, *others[1:]]
    return [{"role": "user", "content": text}, *others]


def _tool_entry(tool: Tool, how: Listing) -> Json:
    function = dict(tool.function)
    if how is not Listing.TEMPLATE:
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": function}


def _call_entry(call: ToolCall, habits: Habits, hide: Hide) -> Json:
    as_text = habits.takes_text_arguments
    arguments = hide(to_json(call.arguments)) if as_text else translated(call.arguments, hide)
    function = {"name": hide(call.name), "arguments": arguments}
    return {"id": hide(call.id), "type": "function", "function": function}


def _calls_as_content(calls: CallFormat, message: Message, hide: Hide) -> str:
    """A message's remark and calls, as the model would write them."""
    remark = calls.framed_remark(hide(message.content)) if message.content else ""
    block = calls.write([Call(call.name, call.arguments) for call in message.calls], hide)
    gap = calls.between_blocks.written if remark and not block[0].isspace() else ""
    return remark + gap + block


class _Remarks:
    """The remarks that a template would lose. They are put into its text afterwards, before their calls."""

    def __init__(self, calls: CallFormat) -> None:
        self._calls = calls
        self._by_tag: dict[str, str] = {}

    def add(self, remark: str) -> str:
        """Returns a tag to go before the first call's name, by which its block will be found."""
        tag = f"remark{token_hex(8)}"
        self._by_tag[tag] = remark
        return tag

    def put_into(self, text: str) -> str:
        for tag, remark in self._by_tag.items():
            start = self._block_start(text, tag)
            text = text[:start] + self._calls.framed_remark(remark) + text[start:]
            text = text.replace(tag, "")
        return text

    def _block_start(self, text: str, tag: str) -> int:
        name_at = max(text.find(tag), 0)
        earliest = max(name_at - _LONGEST_HEAD, 0)
        starts = [text.rfind(beginning, earliest, name_at) for beginning in self._calls.beginnings()]
        start = min((each for each in starts if each >= 0), default=None)
        if start is None:
            raise TemplateError("the model's chat template leaves out the text that goes with a call")
        if self._calls.remark and text[start - 1] == " ":  # which belongs to the call
            return start - 1
        return start


class Renderer:
    """Renders chats with one template, whose model has these formats."""

    def __init__(
        self, template: Template, calls: CallFormat | None, reasoning: ReasoningFormat | None
    ) -> None:
        self.template = template
        self.calls = calls
        self.reasoning = reasoning

    def render(self, chat: Chat, habits: Habits, hide: Hide = str, hiding: Hiding = NOTHING_HIDDEN) -> str:
        """The chat's text. `hide` is applied to each text of the user's."""
        messages = self._arranged(chat.messages, habits)
        last_question = max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)
        remarks = _Remarks(self.calls) if self.calls and not habits.writes_remarks else None
        entries = []
        for index, message in enumerate(messages):
            entry = self._entry(message, hide)
            if message.calls:
                entry |= self._call_fields(message, habits, hide, remarks, is_recent=index > last_question)
            entries.append(entry)
        if chat.continues:
            entries[-1]["content"] += _END_OF_PROMPT
        text = self.template.render(self._variables(chat, entries, hide), hiding)
        if chat.continues:
            text, is_shown, _ = text.rpartition(_END_OF_PROMPT)
            if not is_shown:
                raise TemplateError(
                    "the model's chat template leaves out the message that is to be continued"
                )
        return remarks.put_into(text) if remarks else text

    def _arranged(self, messages: Sequence[Message], habits: Habits) -> list[Message]:
        arranged = [each for message, results in _rounds(messages) for each in (message, *results)]
        if not habits.writes_parallel_calls:
            arranged = list(_one_call_each(arranged))
        if self.calls:
            arranged = list(_with_ids_for(self.calls, arranged))
        return arranged

    def _variables(self, chat: Chat, entries: list[Json], hide: Hide) -> Json:
        our_listing = ""
        if self.calls and chat.tools and chat.has_our_listing:
            our_listing = listing(self.calls, [tool.function for tool in chat.tools], hide)
        variables: Json = translated(chat.variables, hide)
        variables["messages"] = _with_instructions(
            entries, chat.instructions, _joined(our_listing, hide(chat.advice))
        )
        if chat.continues:
            variables["add_generation_prompt"] = False
        if chat.listing is Listing.OURS:
            variables["tools"] = []
        elif chat.tools:
            variables["tools"] = [translated(_tool_entry(tool, chat.listing), hide) for tool in chat.tools]
        return variables

    @once
    def _knows_developers(self) -> bool:
        word = probe_word("developer")
        entries = [{"role": "developer", "content": word}, {"role": "user", "content": "?"}]
        try:
            text = self.template.render({"messages": entries}, NOTHING_HIDDEN)
        except TemplateError:
            return False
        return "developer" in self.template.source and word in text

    def _entry(self, message: Message, hide: Hide) -> Json:
        """A message as templates take it, but for its calls."""
        entry: Json = {"role": message.role, "content": hide(message.content)}
        if message.role == "developer" and not self._knows_developers:
            entry["role"] = "system"
        if message.name is not None:
            entry["name"] = hide(message.name)
        if message.call_id is not None:
            entry["tool_call_id"] = hide(message.call_id)
        if message.reasoning:
            entry |= dict.fromkeys(REASONING_KEYS, hide(message.reasoning))
        return entry

    def _call_fields(
        self, message: Message, habits: Habits, hide: Hide, remarks: _Remarks | None, is_recent: bool
    ) -> Json:
        """The content and the calls of a message that has calls. It `is_recent` if no question follows it."""
        content = hide(message.content)
        tag = ""
        if self.calls and not habits.writes_calls:
            content = _calls_as_content(self.calls, message, hide)
        elif remarks and content:
            tag = remarks.add(content)
            content = ""
        if habits.takes_reasoning_as_content and self.reasoning and message.reasoning and is_recent:
            content = self.reasoning.write(hide(message.reasoning)) + content
        if not habits.writes_calls:
            return {"content": content}
        calls = [_call_entry(call, habits, hide) for call in message.calls]
        calls[0]["function"]["name"] = tag + hide(message.calls[0].name)
        return {"content": content or habits.no_content, "tool_calls": calls}
