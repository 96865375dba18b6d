"""How text is cut up before its bytes are merged, by the name that GGUF files give to each way."""

from typing import Any

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary spells each byte as one printable character.
LETTERS = {byte: chr(byte) for byte in _PRINTABLE}
LETTERS |= {byte: chr(256 + index) for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}

_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_CHINESE_AND_KOREAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "", without: str = "", trailing: str = "/") -> str:
    upper, lower = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{trailing}]*|{_SPACES}"


LIKE_LLAMA3 = "llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "lfm2"
LIKE_QWEN2 = "qwen2", "deepseek-r1-qwen", "megrez"
# Each pattern cuts the pieces that the one before it left.
PATTERNS = {
    **{name: [_GPT2] for name in ("gpt-2", "phi-2", "olmo", "mpt", "exaone4")},
    **{name: [_ONE, _GPT2] for name in ("smollm", "starcoder", "refact", "command-r", "exaone")},
    **{name: [_words(_THREE)] for name in (*LIKE_LLAMA3, "dbrx", "smaug-bpe", "chatglm-bpe", "glm4", "glm5")},
    **{name: [_words(_ONE)] for name in (*LIKE_QWEN2, "stablelm2", "hunyuan")},
    **{name: [_cased_words(_THREE, f"{_ENDINGS}?")] for name in ("gpt-4o", "llama4", "minimax-m2")},
    "qwen35": [_words(_ONE, r"\p{L}\p{M}")],
    "tekken": [_cased_words(_ONE)],
    "kimi-k2": [r"\p{Han}+|" + _cased_words(_THREE, f"{_ENDINGS}?", r"&&[^\p{Han}]", trailing="")],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CHINESE_AND_KOREAN, _ONE],
    "deepseek-v3": [
        _THREE,
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    ],
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
}


def spelled(token: bytes) -> str:
    return "".join(LETTERS[byte] for byte in token)


def pre_tokenizer(patterns: list[str]) -> dict[str, Any]:
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    splits = [split | {"pattern": {"Regex": pattern}} for pattern in patterns]
    return {"type": "Sequence", "pretokenizers": [*splits, BYTES]}


def byte_pair_parts(name: str) -> dict[str, Any]:
    """Of a tokenizer.json, without its vocabulary and merges."""
    return {
        "normalizer": {"type": "NFC"} if name in (*LIKE_QWEN2, "qwen35") else None,
        "pre_tokenizer": pre_tokenizer(PATTERNS[name]),
        "model": {"ignore_merges": name in (*LIKE_LLAMA3, "tekken", "glm4", "glm5", "kimi-k2")},
        "decoder": BYTES,
    }
