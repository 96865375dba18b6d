"""Whether a model is quoting code."""

import re

_FENCE = re.compile(r"^[ \t>]*(?:[-*+] +|\d+[.)] +)?(`{3,}(?=[^`\n]*$)|~{3,})(.*)$", re.MULTILINE)
_SPAN = re.compile(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)")


def ends_in_code(text: str) -> bool:
    """Whether it ends within a code block, or right after the opening of a code span."""
    opening = ""
    for fence, rest in _FENCE.findall(text):
        if not opening:
            opening = fence
        elif fence.startswith(opening) and not rest.strip():
            opening = ""
    last_line = text.rpartition("\n")[2]
    outside_spans = _SPAN.sub("x", last_line[-256:])
    return bool(opening) or (outside_spans.rstrip().endswith("`") and not _FENCE.match(last_line))
