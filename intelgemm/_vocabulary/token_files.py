"""What a checkpoint's tokenizer files say about single tokens. It needs no tokenizer library."""

from intelgemm._base.checks import Json
from intelgemm._base.objects import once
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._vocabulary.gguf import PLAIN_TOKEN
from intelgemm._vocabulary.side_files import TOKENIZER, side_file, tokenizer_config


def _tokens_by_role(config: Json) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}."""
    extra = config.get("extra_special_tokens")
    roles = config | extra if isinstance(extra, dict) else config
    return {role: token for role, token in roles.items() if role.endswith("_token") and type(token) is str}


class TokenFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        # A GGUF file lists every stop and special token, so none is inferred from a config.
        self._lists_its_tokens = checkpoint.is_from_gguf
        self.config = tokenizer_config(checkpoint)
        self.by_role = _tokens_by_role(self.config)

    @once
    def description(self) -> Json:
        """tokenizer.json, or nothing. It is large, and may take a download."""
        return side_file(self._checkpoint, TOKENIZER)

    @once
    def _added_in_config(self) -> dict[int, Json]:
        listed = self.config.get("added_tokens_decoder", {})
        return {int(id): PLAIN_TOKEN | token | {"id": int(id)} for id, token in listed.items()}

    def _named_in_config(self) -> list[str]:
        named = list(self.by_role.values())
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(self.config.get(key), list):
                named += [token for token in self.config[key] if isinstance(token, str)]
        return named

    def vocabulary(self) -> dict[str, int]:
        vocabulary = self.description.get("model", {}).get("vocab", {})
        if isinstance(vocabulary, list):  # of pieces and their scores
            return {piece: id for id, (piece, _) in enumerate(vocabulary)}
        return dict(vocabulary)

    def added(self) -> dict[int, Json]:
        """The added tokens by id, with those that transformers takes from the files beside tokenizer.json."""
        added = {token["id"]: PLAIN_TOKEN | token for token in self.description.get("added_tokens", [])}
        added |= self._added_in_config
        for text, id in side_file(self._checkpoint, "added_tokens.json").items():
            added.setdefault(id, PLAIN_TOKEN | {"id": id, "content": text})
        if not self._lists_its_tokens:
            ids = self.vocabulary() | {token["content"]: id for id, token in added.items()}
            for text in filter(ids.__contains__, self._named_in_config()):
                added.setdefault(ids[text], PLAIN_TOKEN | {"id": ids[text], "content": text})
                added[ids[text]]["special"] = True
        return dict(sorted(added.items()))

    def stops(self) -> list[int]:
        """The tokenizer's own end of an answer, which the model's settings may lack."""
        text = self.by_role.get("eos_token")
        if self._lists_its_tokens or not text:
            return []
        in_config = [id for id, token in self._added_in_config.items() if token["content"] == text]
        return in_config or [id for id, token in self.added().items() if token["content"] == text]
