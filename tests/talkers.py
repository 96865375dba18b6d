"""Small models with a tokenizer, in which token b is the byte b, and a server for one."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import networks
import numpy as np
from helpers import environment, heed_ctrl_c, team
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import intelgemm as ig
from intelgemm._engine.decoder import runner_of
from intelgemm._text.tokenizer import _BYTE_OF

START, END = 256, 257
CONFIG = networks.SIZES | {"vocab_size": 288, "eos_token_id": END}
TEMPLATE = (
    "{% if tools %}<|start|>Call with <tool_call>: {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}"
    "{{ (m.tool_calls or []) | tojson }}<|end|>{% endfor %}"
    "<|start|>{% if think %}<think>{% endif %}{# </think> #}"
)
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def write(folder, config=CONFIG, tensors=None, template=TEMPLATE, special=(), plain=(), **generation):
    networks.write(folder, config, tensors)
    return add_tokenizer(folder, template, special, plain, **generation)


def add_tokenizer(folder, template=TEMPLATE, special=(), plain=(), **generation):
    made = Tokenizer(models.BPE({letter: data[0] for letter, data in _BYTE_OF.items()}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(["<|start|>", "<|end|>", *special])
    made.add_tokens(list(plain))
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def reciting(folder, tokens, **options):
    """It answers anything with these tokens, which must all differ, and then stops."""
    tensors = {name: np.full_like(each, each.ndim == 1) for name, each in networks.tensors_of(CONFIG).items()}
    places = np.zeros(CONFIG["vocab_size"], int)
    places[tokens] = np.arange(len(tokens)) + 1
    tensors["model.embed_tokens.weight"][np.arange(len(places)), places] = 1
    tensors["lm_head.weight"][[*tokens, END], np.arange(len(tokens) + 1)] = 5
    return write(folder, tensors=tensors, **options)


class Actor:
    """An LLM that wants to say a given text. Each of its other tokens is far less likely."""

    def __init__(self, folder, template, special=(), plain=(), **named_tokens):
        self._end = 258 + len(special) + len(plain)  # no text has it
        sizes = {"vocab_size": self._end + 1, "max_position_embeddings": 1 << 15, "num_hidden_layers": 1}
        write(folder, CONFIG | sizes | {"eos_token_id": self._end}, special=special, plain=plain)
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template} | named_tokens))
        self.llm = ig.LLM(folder, team=team(1))
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.prompt = ""  # of the latest answer
        self._script = []
        self._start = 0  # the prompt's length
        runner = runner_of(self.llm.decoder)
        self._run, runner.run = runner.run, self._run_scripted

    def _run_scripted(self, lists, caches, wanted):
        logits = self._run(lists, caches, wanted)
        if len(logits) and not self.prompt:
            self.prompt = self.tokenizer.decode(caches[0]._tokens, skip_special_tokens=False)
            self._start = len(caches[0])
        for back, row in enumerate(logits[::-1]):
            index = len(caches[0]) - back - self._start
            row[self._script[index] if index < len(self._script) else self._end] = 100
        return logits

    def learn(self, text):
        """A list gives its tokens."""
        self._script = self.tokenizer.encode(text).ids if isinstance(text, str) else list(text)
        self.prompt = ""
        return self._script.copy()

    def say(self, text, messages=HELLO, **options):
        return self.llm.generate(messages, max_tokens=len(self.learn(text)) + 100, **options)

    def is_free_to_say(self, text, messages=HELLO, **options):
        """The answer, if no token of the text was ruled out."""
        script = self.learn(text)
        answer = self.say(text, messages, **options)
        return answer if answer.tokens in (script, [*script, self._end]) else None


def tool(name="act", strict=False, schema=None, **properties):
    parameters = schema or {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "Acts.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def calls_of(answer):
    return [
        (each["function"]["name"], json.loads(each["function"]["arguments"])) for each in answer.tool_calls
    ]


@contextmanager
def serving(model, *flags, before="", **variables):
    """Gives the process and its address. It runs the code `before` first. Nobody need read its log."""
    code = f"{before}import runpy; runpy.run_module('intelgemm', run_name='__main__')"
    line = [sys.executable, "-c", code, "serve", *map(str, [model, "--port", 0, *flags])]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        line, env=environment(**variables), text=True, preexec_fn=heed_ctrl_c, **pipes
    ) as server:
        try:
            log = ""
            while not (found := re.search(r"at (http://\S+)/v1", log)):
                more = server.stderr.readline()
                assert more, log
                log += more
            yield server, found[1]
        finally:
            server.kill()
