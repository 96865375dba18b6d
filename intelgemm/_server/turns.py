"""Puts a conversation that comes as a list of items into the messages that `Prompter` takes."""

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._text.tokenizer import require_text


def kind_of(name: str, given: object, kinds: list[str], default: str | None = None) -> tuple[str, Json]:
    """An object's `type`, and the object."""
    fields: Json = checks.of_type(name, given, dict, "an object")
    return checks.choice(f"{name}.type", fields.get("type") or default, kinds), fields


def text_of(name: str, content: object, kinds: list[str]) -> str:
    """A string, or the text of a list of parts of these kinds."""
    if not isinstance(content, list):
        return require_text(name, content)
    parts = [kind_of(f"{name}[{index}]", part, kinds)[1] for index, part in enumerate(content)]
    return "\n".join(require_text(f"the text of {name}", part.get("text")) for part in parts)


class Turns:
    """An assistant's reasoning, text and calls become one message, so that results follow their calls."""

    def __init__(self, joins_users: bool = False) -> None:
        """If it `joins_users`, neighbouring messages of the user become one too."""
        self._joins_users = joins_users
        self.messages: list[Json] = []

    def say(self, role: object, text: str) -> None:
        if role == "assistant":
            self._add("content", text)
        elif self._joins_users and self.messages and self.messages[-1]["role"] == role == "user":
            self.messages[-1]["content"] += f"\n{text}"
        else:
            self.messages.append({"role": role, "content": text})

    def reason(self, text: str) -> None:
        if text:
            self._add("reasoning", text)

    def call(self, id: object, name: object, arguments: object) -> None:
        calls = self._assistant().setdefault("tool_calls", [])
        calls.append({"id": id, "function": {"name": name, "arguments": arguments}})

    def result(self, id: object, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": id, "content": text})

    def _add(self, key: str, text: str) -> None:
        message = self._assistant()
        message[key] = f"{message[key]}\n{text}" if message.get(key) else text

    def _assistant(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant"})
        return self.messages[-1]
