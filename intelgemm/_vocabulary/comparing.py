"""Whether two checkpoints give their tokens the same ids."""

from intelgemm._files.checkpoint import Checkpoint
from intelgemm._vocabulary.token_files import TokenFiles

_SPARE_SHARE = 0.01  # of the tokens, which GGUF may list as ordinary where they only pad the head


def _ordinary_tokens(checkpoint: Checkpoint) -> dict[int, str] | None:
    files = TokenFiles(checkpoint)
    if not files.description:
        return None
    try:
        added = files.added()
        return {id: text for text, id in files.vocabulary().items() if id not in added}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{checkpoint.place} has a damaged tokenizer: {error!r:.100}") from None


def difference(first: Checkpoint, second: Checkpoint, sizes: tuple[int, int]) -> str | None:
    """How their vocabularies differ, in words. `sizes` are those of their heads.

    Models of one family pad their heads differently, and give new meanings to spare tokens. So where both
    have a tokenizer, only its ordinary tokens count.
    """
    one = _ordinary_tokens(first)
    other = _ordinary_tokens(second)
    if one is None or other is None:
        return None if sizes[0] == sizes[1] else f"it has {sizes[0]} tokens, against {sizes[1]}"
    for id in sorted(one.keys() & other.keys()):
        if one[id] != other[id]:
            return f"its token {id} is {one[id]!r:.40}, against {other[id]!r:.40}"
    if abs(len(one) - len(other)) > _SPARE_SHARE * max(len(one), len(other)):
        return f"it has {len(one)} ordinary tokens, against {len(other)}"
    return None
