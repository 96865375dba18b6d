"""What a checkpoint's tokenizer files say about single tokens. It needs no tokenizer library."""

from intelgemm._base.checks import Json
from intelgemm._base.objects import once
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf_vocabulary import PLAIN


class TokenFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.config = checkpoint, checkpoint.tokenizer_config()
        extra = self.config.get("extra_special_tokens")
        roles = self.config | (extra if isinstance(extra, dict) else {})
        self.by_role = {key: own for key, own in roles.items() if key.endswith("_token") and type(own) is str}

    @once
    def description(self) -> Json:
        """tokenizer.json, or nothing. It is large, and may take a download."""
        return self._checkpoint.side_file("tokenizer.json")

    @once
    def _in_config(self) -> dict[int, Json]:
        listed = self.config.get("added_tokens_decoder", {})
        return {int(id): PLAIN | each | {"id": int(id)} for id, each in listed.items()}

    def added(self) -> dict[int, Json]:
        """By id, with those that transformers takes from the files beside tokenizer.json."""
        added = {each["id"]: PLAIN | each for each in self.description.get("added_tokens", [])}
        added |= self._in_config
        for token, id in self._checkpoint.side_file("added_tokens.json").items():
            added.setdefault(id, PLAIN | {"id": id, "content": token})
        vocabulary = self.description.get("model", {}).get("vocab", {})
        if isinstance(vocabulary, list):  # of pieces and their scores
            vocabulary = {piece: id for id, (piece, _) in enumerate(vocabulary)}
        ids, named = vocabulary | {added[id]["content"]: id for id in added}, [*self.by_role.values()]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            named += self.config[key] if isinstance(self.config.get(key), list) else []
        for token in named:
            if isinstance(token, str) and token in ids and not self._checkpoint.lists_its_tokens:
                added.setdefault(ids[token], PLAIN | {"id": ids[token], "content": token})["special"] = True
        return dict(sorted(added.items()))

    def stops(self) -> list[int]:
        """The tokenizer's own end of an answer, which the model's settings may lack."""
        if self._checkpoint.lists_its_tokens or not (token := self.by_role.get("eos_token")):
            return []
        in_config = [id for id, each in self._in_config.items() if each["content"] == token]
        return in_config or [id for id, each in self.added().items() if each["content"] == token]
