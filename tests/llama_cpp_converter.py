"""Runs llama.cpp's converter on folders that have no tokenizer: llama_cpp_converter.py LLAMA_CPP FOLDER..."""

import json
import sys
from pathlib import Path


def main(source, *folders):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf

    for folder in map(Path, folders):
        config = json.loads((folder / "config.json").read_text())
        kind = conversion.get_model_class(config["architectures"][0])
        kind.set_vocab = lambda self: None
        vocabulary = {"model": {"vocab": [""] * config["vocab_size"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's converter counts its tokens
        kind(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf"), eager=True).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
