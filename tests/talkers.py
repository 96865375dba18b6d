"""Small models with a tokenizer, in which token b is the byte b, and a server for one."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import networks
import numpy as np
from helpers import environment
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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


@contextmanager
def serving(model, *flags, **variables):
    """Gives the process and its address."""
    line = [sys.executable, "-m", "intelgemm", "serve", *map(str, [model, "--port", 0, *flags])]
    with subprocess.Popen(line, env=environment(**variables), stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"at (http://\S+)/v1", log)):
                more = server.stderr.readline()
                assert more, log
                log += more
            yield server, found[1]
        finally:
            server.kill()
