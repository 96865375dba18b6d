"""The files that go with a model's weights into a new folder, such as its tokenizer and its licence."""

import json
import re
from pathlib import Path

from intelgemm._files import audit, names
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._vocabulary.side_files import GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, side_file

# Weights in any format, what describes their files, and hidden files. A numbered folder is a further module.
_NO_SIDE_FILE = re.compile(
    r"(?!\d+_\w+/).*\.(safetensors|gguf|bin|pth?|h5|msgpack|onnx|onnx_data|ot|tflite|mlmodel|index\.json)"
    r"|(hf_|adapter_)?(quant(ize)?_)?config\.json|prepared\.json|(.*/)?\..*"
)
_MADE_FROM_GGUF = (TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG)
_USUAL_SIDE_FILES = """LICENSE chat_template.jinja chat_template.json special_tokens_map.json merges.txt
vocab.json added_tokens.json tokenizer.model tiktoken.model preprocessor_config.json processor_config.json
tekken.json""".split()
_SIDE_FILE_DEPTH = 4


def files_to_keep(checkpoint: Checkpoint) -> dict[str, Path | bytes]:
    """The files to keep beside the weights: where each lies, or its contents."""
    if isinstance(checkpoint, Gguf):
        made = {name: side_file(checkpoint, name) for name in _MADE_FROM_GGUF}
        if not made[TOKENIZER]:
            return {}
        return {name: json.dumps(content).encode() for name, content in made.items() if content}
    place = checkpoint.place
    try:
        wanted = [name for name in place.names(_SIDE_FILE_DEPTH) if not _NO_SIDE_FILE.fullmatch(name)]
    except FileNotFoundError:
        audit.warn(place, "its files are not listed, so only the usual ones are kept")
        wanted = [*_MADE_FROM_GGUF, *_USUAL_SIDE_FILES, names.TOOL_TEMPLATE]
    paths = {name: place.fetch(name) for name in wanted}
    return {name: path for name, path in paths.items() if path}
