"""Guesses that a text goes on as it did after the longest match of its latest tokens."""

from collections.abc import Sequence
from math import log

from intelgemm._engine.drafts.drafter import Ask, Drafter, Guessed
from intelgemm._engine.drafts.matcher import LONGEST_MATCH
from intelgemm._engine.drafts.odds import Draft


def _draft(ask: Ask) -> Draft | None:
    text = ask.job.tokens
    matcher = ask.job.matcher
    matcher.follow(text)
    if not matcher.length:
        return None
    evidence: list[float] = []
    chance = 1.0
    for least in ask.least_chances:
        if chance < least:
            break
        evidence.append(log(min(matcher.length + len(evidence), LONGEST_MATCH)))
        chance *= matcher.odds.chance(evidence[-1])
    count = len(evidence)
    tokens = (text[matcher.end : matcher.end + count] * count)[:count]  # a loop goes round again
    return Draft(position=len(text), tokens=tokens, evidence=evidence, odds=matcher.odds)


class TextDrafter(Drafter):
    def guess(self, asks: Sequence[Ask]) -> Guessed:
        return Guessed(list(map(_draft, asks)))
