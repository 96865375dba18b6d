"""Times a model's answers to ordinary questions, with drafts and without, in turns."""

from collections.abc import Callable
from contextlib import closing
from statistics import median
from time import perf_counter
from uuid import uuid4

from intelgemm._bench.records import Drafted
from intelgemm._engine.requests import Usage
from intelgemm._text.options import Options
from intelgemm._text.service import Service

QUESTIONS = {
    "chat": (
        "What should I see on a weekend in Paris?",
        "How can I sleep better? Give me some advice.",
        "Explain how vaccines work.",
        "Write a short email that asks my landlord to repair the heating.",
    ),
    "code": (
        "Write a Python function that checks whether a number is prime.",
        "Write a Python function that merges two sorted lists.",
        "Write a Java method that reverses a string, and explain it.",
        "Write an SQL query for the five customers with the most orders, and explain it.",
    ),
    "arithmetic": (
        "A train travels 180 km in 2.5 hours. How far does it get in 4 hours? Work it out step by step.",
        "Pens cost 3 dollars and notebooks 7. What do 12 pens and 5 notebooks cost? Show your steps.",
        "Solve 4x + 9 = 2x + 27, step by step.",
        "A shirt costs 80 dollars, and gets 15% cheaper. What does it cost now? Explain each step.",
    ),
}
TEMPERATURES = 0.0, 0.7
TOKENS = 128
SECONDS = 8.0  # for each kind of question, at each temperature


def answer(service: Service, question: str, options: Options) -> Usage:
    """It reuses no prefix, so a drafter reads each question too."""
    prompt = [{"role": "user", "content": question}] if service.prompter.template else question
    with closing(service.pieces(service.prompter.prepare(prompt, options, scope=uuid4()))) as pieces:
        *_, last = pieces
    assert last.ending
    return last.ending.usage


def decode_speed(usage: Usage) -> float:
    return (usage.answer_tokens - 1) / usage.answer_seconds


def _measure_kind(service: Service, kind: str, temperature: float, seconds: float) -> Drafted | None:
    """None if every answer ends with its first token."""
    plain: list[Usage] = []
    drafted: list[Usage] = []
    stop = perf_counter() + seconds
    for seed, question in enumerate(QUESTIONS[kind]):
        without, usual = (
            answer(
                service, question, Options(max_tokens=TOKENS, temperature=temperature, seed=seed, draft=draft)
            )
            for draft in (0, None)
        )
        if without.answer_tokens > 1:
            plain.append(without)
            drafted.append(usual)
        if plain and perf_counter() > stop:
            break
    if not plain:
        return None
    return Drafted(
        questions=kind,
        temperature=temperature,
        plain_tokens_per_second=median(map(decode_speed, plain)),
        tokens_per_second=median(map(decode_speed, drafted)),
        gain=median(
            decode_speed(one) / decode_speed(other) for one, other in zip(drafted, plain, strict=True)
        ),
        tokens_per_pass=median((each.answer_tokens - 1) / (each.passes - 1) for each in drafted),
    )


def measure(service: Service, seconds: float, step: Callable[[str], None]) -> list[Drafted]:
    """It calls `step` before each kind of question at each temperature."""
    rows = []
    for temperature in TEMPERATURES:
        for kind in QUESTIONS:
            step(f"{kind} at a temperature of {temperature:g}")
            rows.append(_measure_kind(service, kind, temperature, seconds))
    return [row for row in rows if row]
