"""Whether two checkpoints give their tokens the same ids."""

from intelgemm._files.checkpoint import Checkpoint
from intelgemm._vocabulary.token_files import TokenFiles

_SPARE_SHARE = 0.01  # of the tokens, which GGUF may list as ordinary where they only pad the head


def _ordinary_tokens(files: TokenFiles) -> dict[int, str]:
    added = files.added()
    return {id: text for text, id in files.vocabulary().items() if id not in added}


def difference(first: Checkpoint, second: Checkpoint, sizes: tuple[int, int]) -> str | None:
    """How their vocabularies differ, in words. `sizes` are those of their heads.

    Models of one family pad their heads differently, and give new meanings to spare tokens. So where both
    have a tokenizer, only its ordinary tokens count.
    """
    files = TokenFiles(first), TokenFiles(second)
    if not all(each.description for each in files):
        return None if sizes[0] == sizes[1] else f"it has {sizes[0]} tokens, against {sizes[1]}"
    one, other = map(_ordinary_tokens, files)
    for id in sorted(one.keys() & other.keys()):
        if one[id] != other[id]:
            return f"its token {id} is {one[id]!r:.40}, against {other[id]!r:.40}"
    if abs(len(one) - len(other)) > _SPARE_SHARE * max(len(one), len(other)):
        return f"it has {len(one)} ordinary tokens, against {len(other)}"
    return None
