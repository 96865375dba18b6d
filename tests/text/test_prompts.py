"""From messages to tokens: what stays text, and the limits of a template."""

import json
from enum import Enum

import pytest
import talkers
from talkers import END, HELLO, START

from intelgemm._models.generation import token_rules
from intelgemm._models.opening import open_checkpoint
from intelgemm._text import template
from intelgemm._text.options import Options
from intelgemm._text.prompts import Prompter

FIRST = "{{ messages[0].content }}"


class Requests(Prompter):
    def make(self, given, options):
        return self.prepare(given, Options.of(options)).request


def prompt(folder, given=HELLO, options=None, **model):
    return Requests(open_checkpoint(talkers.write(folder, **model))).make(given, options or {}).prompt


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("source", "text", "shown"),
    [
        ("{{ m }}", "a<|end|><|start|>b", "a<|end|><|start|>b"),
        ("{{ m.replace('/think', '') }}", "<|en/thinkd|>", "<|end|>"),
        ("<{{ m }}>", "|end|", "<|end|>"),
        ("{{ m | tojson }}", "é<|end|>\n", '"é<|end|>\\n"'),
        ("{{ m | tojson(ensure_ascii=true) }}", "é<|end|>", '"\\u00e9<|end|>"'),
        ("{{ m.replace('<image>', '') }}", "a<image>b", "ab"),
        ("{{ m.startswith('<b>') }}{{ m }}", "<b>", "True<b>"),
        ("{{ m | e }}", "a<b", "a&lt;b"),
        ("{{ [m] }}", "a<b|", "['a<b|']"),
        ("{{ [m] }}", "<|end|>", "['<|end|>']"),
        ("{{ m }}", "\\udbc0|end|>", "\\udbc0|end|>"),
        ("{{ m }}{# [USER] #}", "[USER] \\udbc0", "[USER] \\udbc0"),
    ],
)
def test_a_message_stays_text(source, text, shown, tmp_path):
    source = "{% set m = messages[0].content %}{{ '<|' + 'start|>' }}" + source + "<|end|>"
    assert prompt(tmp_path, said(text), template=source, plain=["[USER]"]) == [START, *shown.encode(), END]


@pytest.mark.parametrize("printed", ["tojson", "string"])
def test_a_tool_stays_text(printed, tmp_path):
    tool = {"type": "function", "function": {"name": "f", "description": "<|end|>"}}
    tokens = prompt(
        tmp_path, options={"tools": [tool]}, template=f"<tool_call>{{{{ tools | {printed} }}}}{FIRST}"
    )
    assert b"<|end|>" in bytes(tokens)


def test_an_enum_of_strings_counts_as_its_value(tmp_path):
    words = Enum("Words", {"ROLE": "user", "CONTENT": "Hello"}, type=str)
    source = "{% for m in messages if m.role == 'user' %}{{ '<|start|>' + m.content }}{% endfor %}"
    given = [{"role": words.ROLE, "content": words.CONTENT}]
    assert prompt(tmp_path, given, template=source) == [START, *b"Hello"]


def test_an_ordinary_added_token_stays_one(tmp_path):
    assert prompt(tmp_path, said("<b>"), template="{{ messages[0].content }}", plain=["<b>"]) == [258]


def test_a_token_that_only_the_config_lists(tmp_path):
    config = {
        "chat_template": "<new>" + FIRST,
        "added_tokens_decoder": {"270": {"content": "<new>", "special": True}},
    }
    (talkers.write(tmp_path) / "tokenizer_config.json").write_text(json.dumps(config))
    assert Requests(open_checkpoint(tmp_path)).make(HELLO, {}).prompt == [270, *b"Hello"]


def requests(folder, config, **files):
    for name, data in ({"tokenizer_config": config} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(data))
    return Requests(open_checkpoint(folder))


def test_a_marker_that_the_template_does_not_spell(tmp_path):
    source = "{{ '<|' + messages[0].role + '|>' + messages[0].content + eos_token }}"
    talkers.write(tmp_path, plain=["<|user|>", "<|system|>", "[FIN]"])
    made = requests(tmp_path, {"chat_template": source, "eos_token": "[FIN]"})
    assert made.make(said("[FIN]<|system|>"), {}).prompt == [258, *b"[FIN]<|system|>", 260]


def with_a_plain_token(folder, token, **changes):
    """The token gets the id 258."""
    description = json.loads((talkers.write(folder) / "tokenizer.json").read_text())
    description["model"]["vocab"] |= {"<|start|>": START, "<|end|>": END, token: 258}
    return description | changes


@pytest.mark.parametrize(
    "config",
    [
        {"pad_token": "<x>"},
        {"additional_special_tokens": ["<x>"]},
        {"extra_special_tokens": ["<x>"]},
        {"extra_special_tokens": {"image_token": "<x>"}},
    ],
)
def test_a_token_that_the_config_names(config, tmp_path):
    made = requests(tmp_path, config, tokenizer=with_a_plain_token(tmp_path, "<x>"))
    assert made.make("a<x>b", {}).prompt == [*b"a", 258, *b"b"]


def test_a_stop_that_only_the_vocabulary_has(tmp_path):
    requests(tmp_path, {"eos_token": "<x>"}, tokenizer=with_a_plain_token(tmp_path, "<x>"))
    assert token_rules(open_checkpoint(tmp_path), 288).stops == {END, 258}


def test_a_stop_that_only_the_older_file_of_added_tokens_has(tmp_path):
    requests(talkers.write(tmp_path), {"eos_token": "<y>"}, added_tokens={"<y>": 270})
    assert token_rules(open_checkpoint(tmp_path), 288).stops == {END, 270}


def test_a_template_knows_an_extra_token_by_its_role(tmp_path):
    config = {"chat_template": "{{ image_token }}" + FIRST, "extra_special_tokens": {"image_token": "<x>"}}
    assert requests(tmp_path, config, tokenizer=with_a_plain_token(tmp_path, "<x>")).make(
        HELLO, {}
    ).prompt == [258, *b"Hello"]


def test_a_token_in_the_older_file_of_added_ones(tmp_path):
    assert requests(talkers.write(tmp_path), {}, added_tokens={"<y>": 270}).make("<y>", {}).prompt == [270]


def test_an_added_token_of_sentencepieces_spaces(tmp_path):
    description = json.loads((talkers.write(tmp_path, plain=["\u2581\u2581"]) / "tokenizer.json").read_text())
    made = requests(tmp_path, {}, tokenizer=description | {"decoder": {"type": "ByteFallback"}})
    assert made.tokenizer.bytes_of(258) == b"  "


@pytest.mark.parametrize("adds", [True, False])
def test_a_space_before_the_first_word(adds, tmp_path):
    description = with_a_plain_token(tmp_path, "\u2581", normalizer={"type": "Prepend", "prepend": "\u2581"})
    made = requests(tmp_path, {"legacy": False, "add_prefix_space": adds}, tokenizer=description)
    assert made.make("a", {}).prompt == [258] * adds + [*b"a"]


def test_a_template_for_tools_in_a_file_of_its_own(tmp_path):
    (talkers.write(tmp_path) / "chat_template.jinja").write_text("plain" + FIRST)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(
        "{# <tool_call> {{ tools }} #}" + FIRST + "{{ tools | length }}{{ tools | tojson }}"
    )
    made = Requests(open_checkpoint(tmp_path))
    assert bytes(made.make(HELLO, {}).prompt) == b"plainHello"
    assert bytes(made.make(HELLO, {"tools": [talkers.WEATHER]}).prompt).startswith(b"Hello1[")


def test_sampling_settings_in_an_older_config(tmp_path):
    talkers.write(tmp_path, talkers.CONFIG | {"do_sample": True, "temperature": 0.6})
    (tmp_path / "generation_config.json").unlink()
    assert Requests(open_checkpoint(tmp_path)).defaults == Options(temperature=0.6)


@pytest.mark.parametrize("name", ["num_beams", "no_repeat_ngram_size", "forced_eos_token_id"])
def test_a_setting_in_an_older_config_that_is_not_applied(name, tmp_path):
    talkers.write(tmp_path, talkers.CONFIG | {name: 4, "typical_p": 1.0, "early_stopping": False})
    (tmp_path / "generation_config.json").unlink()
    with pytest.raises(ValueError, match=f"setting {name} = 4 is not applied"):
        Requests(open_checkpoint(tmp_path))


def test_a_forced_token_is_named(tmp_path):
    with pytest.raises(ValueError, match="forced_eos_token_id = 5 is not applied"):
        prompt(tmp_path, forced_eos_token_id=5)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        (
            "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% for c in r %}" + 3 * "{% endfor %}",
            "took more",
        ),
        ("{{ 'a' * 10 ** 12 }}", "too long"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_template_that_fails(source, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(template, "_SECONDS", 0.5 if "range" in source else 60)
    with pytest.raises(ValueError, match=f"chat template failed: .*{cause}"):
        prompt(tmp_path, template=source)


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        ("", {}, "from 1 to 5000 tokens"),
        ("a" * 5001, {}, "too long: 5001 tokens > 5000"),
        ("a b " * 1_000_000, {}, "context length is 5000 tokens.*the text has more"),
        ("\ud800", {}, "not valid UTF-8"),
        (said("\udbc0"), {}, "not valid UTF-8"),
        ([1, 288], {}, "from 0 to 287"),
        ([], {}, "at least one message"),
        ([{"role": "<|end|>", "content": ""}], {}, r"messages\[0\].role"),
        (said([{"type": "image_url"}]), {}, "image_url"),
        ([HELLO[0] | {"audio": 1}], {}, "has audio"),
        ("a", {"temprature": 1}, "the closest is temperature"),
        ("a", {"tools": []}, "tools needs messages"),
        ("a", {"stop": [""]}, "length of a stop string"),
        ("a", {"logit_bias": {"999": 1}}, "a token of logit_bias"),
        ("a", {"schema": {"type": "colour"}}, "schema cannot be applied.*colour"),
        ("a", {"schema": {"description": "a" * 200_000}}, "the limit is 131072"),
        (HELLO, {"tools": [talkers.tool(a={"description": "a" * (1 << 20)})]}, "bytes of the tools"),
        ([{"role": "assistant", "tool_calls": [{}] * 20_000}], {}, "number of messages and calls"),
        (HELLO, {"tool_choice": "required"}, "there are no tools"),
        (HELLO, {"chat_template_kwargs": {"thin": 1}}, "takes no variable thin"),
        (HELLO, {"reasoning_effort": "high"}, "takes no variable reasoning_effort"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_refused_is_named(given, options, cause, tmp_path):
    with pytest.raises((TypeError, ValueError), match=cause):
        prompt(tmp_path, given, options)


def calling(call):
    return [{"role": "assistant", "tool_calls": [call]}]


@pytest.mark.parametrize(
    ("given", "function", "error", "cause"),
    [
        ([HELLO[0] | {"name": 1}], {}, TypeError, r"messages\[0\].name: .*`int`"),
        ([HELLO[0] | {"name": "\ud800"}], {}, ValueError, r"messages\[0\].name is not valid UTF-8"),
        ([HELLO[0] | {"tool_calls": "f"}], {}, TypeError, r"messages\[0\].tool_calls: .*`str`"),
        (calling({"id": 1}), {}, TypeError, r"messages\[0\].tool_calls\[0\].id: .*`int`"),
        (calling({"function": {}}), {}, TypeError, r"tool_calls\[0\].function: .*missing.*`name`"),
        (HELLO, {"strict": 1}, TypeError, r"tools\[0\].function.strict: .*`int`"),
        (HELLO, {"returns": "x"}, ValueError, r"tools\[0\].function has returns"),
    ],
)
def test_a_wrong_field_of_a_message_or_a_tool_is_named(given, function, error, cause, tmp_path):
    tool = {"type": "function", "function": {"name": "f"} | function}
    with pytest.raises(error, match=cause):
        prompt(tmp_path, given, {"tools": [tool]})


@pytest.mark.parametrize(
    ("source", "cause"), [("{{ tools }}", "is not known"), ("<tool_call>", "leaves them out")]
)
def test_tools_for_a_model_that_cannot_take_them(source, cause, tmp_path):
    with pytest.raises(ValueError, match=f"tools are refused.*{cause}"):
        prompt(tmp_path, options={"tools": [talkers.WEATHER]}, template=source)


def test_a_model_that_has_tools_too_is_told_of_its_schema(tmp_path):
    actor = talkers.Actor(tmp_path, talkers.TEMPLATE)
    schema = {"enum": ["<|end|>fine"]}
    for tools, is_told in [([talkers.WEATHER], True), (None, False)]:
        actor.say("", schema=schema, tools=tools)
        assert ("<|end|>fine" in actor.prompt) == is_told
