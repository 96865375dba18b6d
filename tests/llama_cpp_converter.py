"""Runs llama.cpp's converter on folders that have no tokenizer: llama_cpp_converter.py LLAMA_CPP FOLDER..."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

# The converter knows these text models only inside their wrappers.
WRAPPERS = {"Gemma4UnifiedForCausalLM": "Gemma4UnifiedForConditionalGeneration"}


def files_for(folder):
    """The converter's flags, by the prefix of each file. A folder can ask for its prediction layer apart."""
    if folder.name.endswith("apart"):
        return {"": {"no_mtp": True}, "mtp-": {"mtp_only": True}}
    return {"": {"no_mtp": False}}


def main(source, *folders):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf

    for folder in map(Path, folders):
        config = json.loads((folder / "config.json").read_text())
        kind = conversion.get_model_class(
            WRAPPERS.get(config["architectures"][0], config["architectures"][0])
        )
        for each in (kind, getattr(kind, "Ministral3Model", kind)):  # Mistral 3's hands its work to another
            each.set_vocab = lambda self: None
        vocabulary = {
            "model": {"vocab": [""] * config.get("text_config", config)["vocab_size"]},
            "added_tokens": [],
        }
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's converter counts its tokens
        for prefix, flags in files_for(folder).items():
            out = folder.with_name(f"{prefix}{folder.name}.gguf")
            with patch.multiple(kind, **flags):
                kind(folder, gguf.LlamaFileType.ALL_F32, out, eager=True).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
