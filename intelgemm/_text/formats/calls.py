"""The description of a format of tool calls. Its writer, its reader and its grammar all follow from it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from intelgemm._base.checks import Json
from intelgemm._text.formats import frames
from intelgemm._text.formats.frames import GAP, NEWLINE, SLOT, SPACE, Choice, Filler, Frame, Gap
from intelgemm._text.formats.notations import JSON, Hide, NotACallError, Notation, json_at
from intelgemm._text.grammar.lark import Lark
from intelgemm._text.marks import Marks
from intelgemm._text.schemas import Schema

Tools = Mapping[str, Schema]  # the schema of each one's arguments, by its name


class Call(NamedTuple):
    name: str
    arguments: Json


class Block(NamedTuple):
    """The calls that could be read so far."""

    calls: list[Call]
    end: int
    is_closed: bool


@dataclass(frozen=True, eq=False)
class CallLayout:
    """One call: a head with the tool's name, its arguments, and a tail."""

    head: Frame
    notation: Notation
    tail: Frame = ()

    def write(self, name: str, arguments: Json, hide: Hide) -> str:
        head = frames.written(self.head, hide(name))
        return head + self.notation.write(arguments, hide) + frames.written(self.tail)

    def head_at(self, text: str, start: int, marks: Marks, tools: Tools) -> tuple[str, int] | None:
        """The name of a known tool, and where the head ends."""
        names = "|".join(map(re.escape, sorted(tools, key=len, reverse=True)))
        found = re.compile(frames.pattern_of(self.head, marks, f"({names})")).match(text, start)
        return (next(filter(None, found.groups())), found.end()) if found else None

    def read(self, text: str, start: int, marks: Marks, tools: Tools, is_whole: bool) -> tuple[Call, int]:
        """A call, and where it ends. If the text `is_whole`, it may end where the tail would begin."""
        head = self.head_at(text, start, marks, tools)
        if head is None:
            raise ValueError("no known tool is named")
        name, position = head
        arguments, position = self.notation.read(text, position, marks, tools[name], self.tail)
        if not isinstance(arguments, dict):
            raise NotACallError
        tail = re.compile(frames.pattern_of(self.tail, marks)).match(text, position)
        if tail:
            return Call(name, arguments), tail.end()
        missing = marks.show(text[position:]).strip()
        if is_whole and arguments and frames.written(self.tail).strip().startswith(missing):
            return Call(name, arguments), len(text)
        raise ValueError("the call has no end")


class ObjectLayout(CallLayout):
    """A JSON object with the name and the arguments. It is read with its keys in any order."""

    def __init__(self, arguments_key: str = "arguments", needs_arguments: bool = False) -> None:
        """It `needs_arguments` where no tag tells it from an answer in JSON."""
        self._needs_arguments = needs_arguments
        comma = (GAP, ",", SPACE)
        colon = (GAP, ":", SPACE)
        kind = Choice((), ('"type"', *colon, '"function"', *comma))
        other_key = "parameters" if arguments_key == "arguments" else "arguments"
        key = Choice((f'"{arguments_key}"',), (f'"{other_key}"',))
        identity = Choice((), (*comma, '"id"', *colon, Filler('"[A-Za-z0-9_]{1,64}"', "")))
        head = ("{", GAP, kind, '"name"', *colon, '"', SLOT, '"', *comma, key, *colon)
        super().__init__(head=head, notation=JSON, tail=(identity, GAP, "}"))

    def read(self, text: str, start: int, marks: Marks, tools: Tools, is_whole: bool) -> tuple[Call, int]:
        call, end = json_at(text, start, marks)
        if not isinstance(call, dict) or call.keys() - {"name", "arguments", "parameters", "type", "id"}:
            raise NotACallError
        if "arguments" not in call and "parameters" not in call and self._needs_arguments:
            raise NotACallError
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments, _ = json_at(arguments, 0, marks)
        if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
            raise NotACallError
        return Call(name, arguments), end


def _given_id(name: str, number: int, given: str) -> str:
    return given


@dataclass(frozen=True, eq=False)
class CallFormat:
    """A *block* is an opening, calls with separators between them, and a closing."""

    name: str
    signs: tuple[str, ...]  # a chat template that holds all of them has this format
    layout: CallLayout
    opening: Frame = ()
    separator: Frame | None = None  # without one, each call has a block of its own
    closing: Frame = ()
    between_blocks: Gap = NEWLINE
    # These beginnings are common in text, so they count only where the model has not begun to say something.
    weak_beginnings: tuple[str, ...] = ()
    remark: tuple[str, str] | None = None  # around the text that goes before a call, if that needs a frame
    id_in_prompt: Callable[[str, int, str], str] = _given_id  # from a call's name, its number and its id

    def beginnings(self) -> list[str]:
        return list(dict.fromkeys(frames.beginnings(self.opening + self.layout.head)))

    def literals(self) -> list[str]:
        whole = self.opening + self.layout.head + self.layout.tail + (self.separator or ()) + self.closing
        return [*frames.literals(whole), *self.layout.notation.literals()]

    def write(self, calls: Sequence[Call], hide: Hide = str) -> str:
        texts = [self.layout.write(name, arguments, hide) for name, arguments in calls]
        blocks = texts if self.separator is None else [frames.written(self.separator).join(texts)]
        opening = frames.written(self.opening)
        closing = frames.written(self.closing)
        return self.between_blocks.written.join(opening + block + closing for block in blocks)

    def framed_remark(self, text: str) -> str:
        """The text that goes before a call, as the model writes it."""
        before, after = self.remark or ("", "")
        return before + text + after

    def names_a_tool(self, text: str, marks: Marks, tools: Tools) -> bool:
        opened = re.match(frames.pattern_of(self.opening, marks), text)
        return bool(opened and self.layout.head_at(text, opened.end(), marks, tools))

    def preview(self, text: str, marks: Marks, tools: Tools) -> Call | None:
        """The first call of a block that goes on, with its arguments so far, if those can be read."""
        opened = re.match(frames.pattern_of(self.opening, marks), text)
        head = self.layout.head_at(text, opened.end(), marks, tools) if opened else None
        if not head:
            return None
        name, start = head
        try:
            arguments = self.layout.notation.preview(text, start, marks, tools[name], self.layout.tail)
        except (ValueError, RecursionError, NotACallError):
            return None
        return Call(name, arguments) if isinstance(arguments, dict) else None

    def read(self, text: str, marks: Marks, tools: Tools, is_whole: bool) -> Block:
        """The block with which the marked text begins. Raises NotACallError if there can be none."""
        separator = None if self.separator is None else re.compile(frames.pattern_of(self.separator, marks))
        closing = re.compile(frames.pattern_of(self.closing, marks))
        block = Block([], 0, is_closed=False)
        before = re.match(frames.pattern_of(self.opening, marks), text)
        while before:
            try:
                call, end = self.layout.read(text, before.end(), marks, tools, is_whole)
            except (ValueError, RecursionError):
                break
            except NotACallError:
                if not block.calls:
                    raise
                break
            block = Block([*block.calls, call], end, is_closed=False)
            closed = closing.match(text, end) if self.closing or separator is None else None
            if closed:
                return Block(block.calls, closed.end(), is_closed=True)
            before = separator.match(text, end) if separator else None
        return block

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        head = frames.grammar_of(self.layout.head, lark, json.dumps(name))
        arguments = self.layout.notation.grammar(lark, schema)
        tail = frames.grammar_of(self.layout.tail, lark)
        return f"{head} {arguments} {tail}"

    def block_grammar(self, lark: Lark, calls: Sequence[str], is_parallel: bool) -> str:
        call = lark.rule(*calls)
        if is_parallel and self.separator is not None:
            call = f"{call} ({frames.grammar_of(self.separator, lark)} {call})*"
        opening = frames.grammar_of(self.opening, lark)
        closing = frames.grammar_of(self.closing, lark)
        return lark.rule(f"{opening} {call} {closing}")


def listing(call_format: CallFormat, functions: Sequence[Json], hide: Hide) -> str:
    """Tells a model about its tools, where its template does not."""
    lines = "\n".join(JSON.write(function, hide) for function in functions)
    example = call_format.write([Call("tool_name", {"argument_name": "value"})]).strip()
    return (
        f"## Tools\n\nYou can call these tools. Each line describes one, with a JSON Schema:\n\n{lines}\n\n"
        f"To call one, write exactly this form, with its name and its arguments:\n\n{example}"
    )
