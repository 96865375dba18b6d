"""Gets every message, tool and earlier call into a prompt, whatever its template skips.

A template is tried on *probes*, in which each text is a word that nothing else has. What it leaves out is
given in another form, or written in the model's own format. What is still missing then is refused by name.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from secrets import token_hex

from intelgemm._base.checks import Json
from intelgemm._base.objects import once
from intelgemm._text import schemas
from intelgemm._text.formats.calls import Call, CallFormat, listing
from intelgemm._text.formats.notations import Hide, to_json
from intelgemm._text.formats.reasoning import ReasoningFormat
from intelgemm._text.hiding import Hiding, translated
from intelgemm._text.messages import REASONING_KEYS, Message, Tool, ToolCall
from intelgemm._text.schemas import Schema
from intelgemm._text.template import Template, TemplateError

PROBE_WORD = re.compile(r"probe[a-z0-9]+?word")
_NOTHING_HIDDEN = Hiding([])
_INSTRUCTIONS = "system", "developer"
_LONGEST_HEAD = 80  # from the beginning of a block to its first name


def probe_word(label: object) -> str:
    return f"probe{label}word"


def probe_call(label: object) -> ToolCall:
    return ToolCall(
        f"probe{label:0>4}", probe_word(f"name{label}"), {"probekey": probe_word(f"value{label}")}
    )


def probe_round(*labels: int, content: str = "", reasoning: str = "") -> list[Message]:
    """A question, some calls, and their results."""
    calls = tuple(map(probe_call, labels))
    results = [Message("tool", probe_word(f"result{at}"), call_id=call.id) for at, call in enumerate(calls)]
    return [
        Message("user", probe_word("user")),
        Message("assistant", content, None, reasoning, calls),
        *results,
    ]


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
    no_content: str | None = ""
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


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _rounds(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow its calls. Many templates pair those by their order."""
    index = 0
    while index < len(messages):
        message, end = messages[index], index + 1
        while message.calls and end < len(messages) and messages[end].role == "tool":
            end += 1
        places: dict[str | None, int] = {call.id: place for place, call in enumerate(message.calls)}
        yield (
            message,
            sorted(messages[index + 1 : end], key=lambda result: places.get(result.call_id, len(places))),
        )
        index = end


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    for message, results in _rounds(messages):
        yield replace(message, calls=message.calls[:1])
        for call in message.calls[1:]:
            if (results and results[0].call_id not in (call.id, None)) or len(results) > 1:
                yield results.pop(0)
            yield Message("assistant", "", calls=(call,))
        yield from results


def _with_ids_for(calls: CallFormat, messages: Sequence[Message]) -> Iterator[Message]:
    count, renamed = 0, dict[str | None, str]()
    for message in messages:
        earlier = []
        for call in message.calls:
            renamed[call.id] = calls.id_in_prompt(call.name, count, call.id)
            earlier.append(replace(call, id=renamed[call.id]))
            count += 1
        yield replace(message, calls=tuple(earlier), call_id=renamed.get(message.call_id, message.call_id))


def _with_instructions(entries: list[Json], where: Instructions, ours: str) -> list[Json]:
    """`ours` goes after the first instructions."""
    if where is Instructions.IN_PLACE:
        count = int(entries[0]["role"] in _INSTRUCTIONS)
        moved, others = entries[:count], entries[count:]
    else:
        moved = [entry for entry in entries if entry["role"] in _INSTRUCTIONS]
        others = [entry for entry in entries if entry["role"] not in _INSTRUCTIONS]
    if not (moved or ours):
        return entries
    text = _joined(*(entry["content"] for entry in moved), ours)
    if where is not Instructions.IN_THE_QUESTION:
        return [(moved[0] if moved else {"role": "system"}) | {"content": text}, *others]
    if others and others[0]["role"] == "user":
        return [others[0] | {"content": _joined(text, others[0]["content"])}, *others[1:]]
    return [{"role": "user", "content": text}, *others]


def _probe_tool(index: int, tool: Tool) -> Tool:
    function = json.loads(json.dumps(tool.function)) | {"name": probe_word(f"tool{index}")}
    if function.get("description"):
        function["description"] = probe_word(f"about{index}")
    parameters = function.get("parameters") or {}
    for place, each in enumerate(parameters.get("properties", {}).values()):
        if isinstance(each, dict):
            each["description"] = probe_word(f"about{index}x{place}")
    for place, inner in enumerate(list(schemas.within(parameters))):
        word = probe_word(f"detail{index}x{place}")
        if isinstance(inner.get("enum"), list):
            inner["enum"].append(word)
        elif "const" in inner:
            inner["const"] = word
        elif inner is not parameters and inner.get("description") and "properties" not in inner:
            inner["description"] = word
        if isinstance(inner.get("properties"), dict) and inner["properties"]:
            inner["properties"][probe_word(f"key{index}x{place}")] = {"type": "string"}
    return Tool(function, tool.schema)


def _probe_message(index: int, message: Message) -> Message:
    calls = [replace(probe_call(f"{index}x{at}"), id=call.id) for at, call in enumerate(message.calls)]
    content = message.content.strip() and probe_word(index)
    return replace(message, content=content, reasoning=message.reasoning and "reasoning", calls=tuple(calls))


class Conversations:
    """Renders chats with one template."""

    def __init__(
        self, template: Template, calls: CallFormat | None, reasoning: ReasoningFormat | None
    ) -> None:
        self.template = template
        self.calls = calls
        self.reasoning = reasoning

    def fitted(self, chat: Chat) -> Chat:
        """The first arrangement under which nothing is left out."""
        if chat.tools:
            chat = self._with_a_first_question(replace(chat, listing=self._listing_for(chat)))
        probes = [_probe_message(index, message) for index, message in enumerate(chat.messages)]
        has_ours = chat.listing in (Listing.BOTH, Listing.OURS)
        has_instructions = has_ours or any(message.role in _INSTRUCTIONS for message in probes)
        tools = [
            replace(tool, function=tool.function | {"name": probe_word("tool")}) for tool in chat.tools[:1]
        ]
        problems = []
        for where in Instructions if has_instructions else [Instructions.IN_PLACE]:
            try:
                text = self.render(replace(chat, messages=probes, tools=tools, instructions=where))
                self._require_all(probes, bool(tools), set(PROBE_WORD.findall(text)))
                return replace(chat, instructions=where)
            except TemplateError as error:
                problems.append(error)
        raise problems[0]

    @staticmethod
    def _require_all(probes: list[Message], has_tools: bool, shown: set[str]) -> None:
        if has_tools and probe_word("tool") not in shown:
            raise TemplateError("tools are refused, since this model's chat template leaves them out")
        for index, message in enumerate(probes):
            if message.content and message.content not in shown:
                raise TemplateError(
                    f"the model's chat template leaves out messages[{index}], of role {message.role}"
                )
            if not shown.issuperset(call.arguments["probekey"] for call in message.calls):
                raise TemplateError(
                    f"the model's chat template leaves out the tool_calls of messages[{index}]"
                )

    def _with_a_first_question(self, chat: Chat) -> Chat:
        """Llama 3 puts the tools into the first message, and takes that for the user's."""
        first = next((at for at, each in enumerate(chat.messages) if each.role not in _INSTRUCTIONS), 0)
        if chat.messages[first].role != "assistant":
            return chat
        texts = {self.tried(replace(chat, messages=[Message(role, "?")])) for role in ("user", "assistant")}
        if len(texts) > 1:
            return chat
        return replace(chat, messages=[*chat.messages[:first], Message("user", ""), *chat.messages[first:]])

    def _listing_for(self, chat: Chat) -> Listing:
        tools = [_probe_tool(index, tool) for index, tool in enumerate(chat.tools)]
        wanted = set(PROBE_WORD.findall(json.dumps([tool.function for tool in tools])))
        for each in (Listing.TEMPLATE, Listing.TEMPLATE_WITH_DEFAULTS):
            text = self.tried(Chat([Message("user", "?")], tools, chat.variables, each))
            if text:
                shown = set(PROBE_WORD.findall(text))
                return each if shown >= wanted else Listing.BOTH if shown else Listing.OURS
        return Listing.OURS

    def tried(self, chat: Chat, habits: Habits | None = None) -> str:
        """Its text, or nothing if the template fails on it."""
        try:
            return self.render(chat, habits=habits)
        except TemplateError:
            return ""

    def _tried_round(self, habits: Habits, messages: list[Message]) -> str:
        parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}}
        function = {"name": "tool", "description": "A tool.", "parameters": parameters}
        return self.tried(Chat(messages, [Tool(function, Schema("a probe", parameters))]), habits)

    def _habits_for_one_call(self) -> Habits:
        words = [probe_word("value0"), *([probe_word("name0")] if self.calls else [])]
        for as_text in (False, True):
            texts = {}
            for no_content in ("", None):
                habits = Habits(takes_text_arguments=as_text, no_content=no_content)
                text = self._tried_round(habits, probe_round(0))
                is_mangled = "'probekey'" in text or '\\"probekey' in text  # Python's repr, or JSON in JSON
                if all(word in text for word in words) and not is_mangled:
                    texts[habits] = text
            if texts:  # with the other, it may write an empty turn or "None"
                return min(texts, key=lambda habits: len(texts[habits]))
        return Habits(writes_calls=False)

    def _opens_a_second_block(self, habits: Habits) -> bool:
        """DeepSeek-R1's templates open only the first."""
        if not self.calls:
            return True
        second = [Message("assistant", "Done."), *probe_round(1)]
        texts = [self._tried_round(habits, probe_round(0) + more) for more in ([], second)]
        one, two = (sum(map(text.count, self.calls.beginnings())) for text in texts)
        return two > one

    @once
    def _habits(self) -> Habits:
        habits = self._habits_for_one_call()
        if habits.writes_calls and not self._opens_a_second_block(habits):
            habits = Habits(writes_calls=False)
        remark, thought, value = probe_word("remark"), probe_word("thought"), probe_word("value0")
        if habits.writes_calls:
            is_parallel = probe_word("value1") in self._tried_round(habits, probe_round(0, 1))
            ending = [Message("assistant", "Done."), Message("user", "Thanks.")]
            remarked = probe_round(0, content=remark, reasoning=thought)
            texts = [self._tried_round(habits, remarked + more) for more in ([], ending)]
            writes_remarks = all(remark in text.rpartition(value)[0] for text in texts)
            habits = replace(habits, writes_parallel_calls=is_parallel, writes_remarks=writes_remarks)
        if self.reasoning and habits.writes_remarks and (habits.writes_calls or self.calls):
            plain = self._tried_round(habits, probe_round(0, reasoning=thought))
            turn = plain.rpartition(probe_word("user"))[2].partition(value)[0]
            as_content = replace(habits, takes_reasoning_as_content=True)
            is_unknown_to_it = thought not in plain and self.reasoning.closing not in turn
            if is_unknown_to_it and thought in self._tried_round(
                as_content, probe_round(0, reasoning=thought)
            ):
                return as_content
        return habits

    @once
    def _knows_developers(self) -> bool:
        messages = [Message("developer", probe_word("developer")), Message("user", "?")]
        entries = [{"role": message.role, "content": message.content} for message in messages]
        try:
            text = self.template.render({"messages": entries}, _NOTHING_HIDDEN)
        except TemplateError:
            return False
        return "developer" in self.template.source and probe_word("developer") in text

    def render(
        self, chat: Chat, hide: Hide = str, hiding: Hiding = _NOTHING_HIDDEN, habits: Habits | None = None
    ) -> str:
        """`hide` is applied to each text of the user's."""
        has_calls = any(message.calls for message in chat.messages)
        habits = habits or (self._habits if has_calls else Habits())
        messages = [each for message, results in _rounds(chat.messages) for each in (message, *results)]
        if not habits.writes_parallel_calls:
            messages = list(_one_call_each(messages))
        if self.calls:
            messages = list(_with_ids_for(self.calls, messages))
        last_question = max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)
        remarks = dict[str, str]()
        entries = [
            self._entry(message, habits, hide, remarks, is_recent=index > last_question)
            for index, message in enumerate(messages)
        ]
        has_ours = chat.tools and chat.listing in (Listing.BOTH, Listing.OURS)
        ours = (
            listing(self.calls, [tool.function for tool in chat.tools], hide)
            if self.calls and has_ours
            else ""
        )
        variables = translated(chat.variables, hide) | {
            "messages": _with_instructions(entries, chat.instructions, ours)
        }
        if chat.listing is Listing.OURS:
            variables["tools"] = []
        elif chat.tools:
            variables["tools"] = [
                translated(_for_a_template(tool, chat.listing), hide) for tool in chat.tools
            ]
        return self._with_remarks(self.template.render(variables, hiding), remarks)

    def _entry(
        self, message: Message, habits: Habits, hide: Hide, remarks: dict[str, str], is_recent: bool
    ) -> Json:
        """A remark that the template would lose goes to `remarks`, by a tag that its call's name gets."""
        is_plain_system = message.role == "developer" and not self._knows_developers
        entry: Json = {
            "role": "system" if is_plain_system else message.role,
            "content": hide(message.content),
        }
        optional = {"name": message.name, "tool_call_id": message.call_id}
        entry |= {key: hide(text) for key, text in optional.items() if text is not None}
        if message.reasoning:
            entry |= dict.fromkeys(REASONING_KEYS, hide(message.reasoning))
        if not message.calls:
            return entry
        tag = ""
        if not habits.writes_calls and self.calls:
            block = self.calls.write([Call(call.name, call.arguments) for call in message.calls], hide)
            remark = self._framed_remark(entry["content"]) if message.content else ""
            gap = self.calls.between_blocks.written if remark and not block[0].isspace() else ""
            entry["content"] = remark + gap + block
        elif not habits.writes_remarks and self.calls and message.content:
            tag = f"remark{token_hex(8)}"
            remarks[tag] = entry["content"]
            entry["content"] = ""
        if habits.takes_reasoning_as_content and self.reasoning and message.reasoning and is_recent:
            entry["content"] = self.reasoning.write(hide(message.reasoning)) + entry["content"]
        if habits.writes_calls:
            entry["content"] = entry["content"] or habits.no_content
            entry["tool_calls"] = [_call_entry(call, habits, hide) for call in message.calls]
            entry["tool_calls"][0]["function"]["name"] = tag + hide(message.calls[0].name)
        return entry

    def _framed_remark(self, text: str) -> str:
        before, after = (self.calls and self.calls.remark) or ("", "")
        return before + text + after

    def _with_remarks(self, text: str, remarks: dict[str, str]) -> str:
        """Puts each before the block that has its tag."""
        for tag, remark in remarks.items():
            assert self.calls
            name_at = max(text.find(tag), 0)
            earliest = max(name_at - _LONGEST_HEAD, 0)
            starts = [text.rfind(beginning, earliest, name_at) for beginning in self.calls.beginnings()]
            start = min((each for each in starts if each >= 0), default=None)
            if start is None:
                raise TemplateError("the model's chat template leaves out the text that goes with a call")
            if self.calls.remark and text[start - 1] == " ":  # which belongs to the call
                start -= 1
            text = (text[:start] + self._framed_remark(remark) + text[start:]).replace(tag, "")
        return text


def _for_a_template(tool: Tool, how: Listing) -> Json:
    function = dict(tool.function)
    if how is not Listing.TEMPLATE:
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": function}


def _call_entry(call: ToolCall, habits: Habits, hide: Hide) -> Json:
    arguments = (
        hide(to_json(call.arguments)) if habits.takes_text_arguments else translated(call.arguments, hide)
    )
    return {
        "id": hide(call.id),
        "type": "function",
        "function": {"name": hide(call.name), "arguments": arguments},
    }
