"""Decides, for each step, who guesses for each job and how many of those guesses the pass checks.

It aims for the most tokens in a given time. Time counts in passes of one row. What it learns outlives the
jobs, and only ever changes their speed.
"""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from itertools import takewhile
from time import perf_counter

from intelgemm._engine.drafts.drafter import Ask
from intelgemm._engine.drafts.networks import NetworkDrafter
from intelgemm._engine.drafts.odds import Draft
from intelgemm._engine.drafts.record import Record
from intelgemm._engine.drafts.row_costs import RowCosts
from intelgemm._engine.drafts.text import TextDrafter
from intelgemm._engine.job import Job
from intelgemm._engine.requests import MAX_GUESSES
from intelgemm._graph.runner import Runner
from intelgemm._layers.team import planner_of
from intelgemm._planning.plan import INT8
from intelgemm._planning.planner import ridge_rows

_DOUBT = 0.04  # is taken from each guess's chance, so that a tie goes to the pass without it
_ALL = (0.0,) * MAX_GUESSES
_SURE = 0.9  # a guess from the text with this chance saves running a network
_LEAST_HORIZON = 200  # the further tokens that an answer is expected to have, unless it has had more
_CATCH_UP_TOKENS = 256  # in a step, while other jobs wait for it


class Drafting:
    """The text always guesses. A `drafter` guesses where the text is not sure."""

    def __init__(self, runner: Runner, drafter: NetworkDrafter | None = None) -> None:
        machine = planner_of(runner.team).machine()
        self.costs = RowCosts(runner.network.parts, ridge_rows(machine, machine.fastest_isa, INT8))
        self.runners = [drafter.runner] if drafter else []
        self.reads_hidden_states = drafter is not None and drafter.reads_hidden_states
        drafters_bytes = sum(each.network.token_bytes for each in self.runners)
        self.record = Record(share_of_bytes=drafters_bytes / runner.network.token_bytes)
        self._text_drafter = TextDrafter()
        self.drafter = drafter

    def guesses(self, jobs: Sequence[Job], stops: Container[int], has_prompts: bool) -> dict[Job, list[int]]:
        """For the jobs that decode in a step. Beside prompts, only a fixed number of guesses is made."""
        for job in jobs:
            self._learn_from(job)
        guessing = [job for job in jobs if job.most_guesses and (job.has_fixed_draft or not has_prompts)]
        drafts = self._from_text(guessing, len(jobs)) if guessing else {}
        spent = 0.0
        if self.drafter and jobs:
            unsure = [job for job in guessing if job.uses_drafter and not _is_sure(drafts.get(job))]
            asks = self._asks(self.drafter, jobs, unsure, is_alone=len(jobs) == 1 and not has_prompts)
            from_network = self._from_network(self.drafter, asks) if asks else {}
            if from_network:
                spent = self.record.cost * self._cost_of_rounds(from_network.values(), len(from_network))
                drafts |= from_network
            else:
                self.record.note_idle_step()
        if not drafts:
            return {}
        counts = self._counts(drafts, len(jobs), spent)
        return {
            job: list(takewhile(lambda token: token not in stops, drafts[job].tokens[:count]))
            for job, count in counts.items()
        }

    def follow(self, jobs: Sequence[Job]) -> None:
        """Lets the drafter read the hidden states of the pieces of prompts that were just prefilled."""
        if self.drafter and jobs:
            self.drafter.guess([Ask(job, least_chances=()) for job in jobs])

    def _learn_from(self, job: Job) -> None:
        while job.drafts:
            draft = job.drafts.pop()
            for evidence, was_right in draft.outcomes(job.tokens):
                draft.odds.learn(evidence, was_right)
                if draft.odds is not job.matcher.odds:
                    self.record.note_guess(was_right)

    def _from_text(self, jobs: Sequence[Job], rows: int) -> dict[Job, Draft]:
        """`rows` is the number of jobs that decode."""
        # No guess with less of a chance could pay for its row.
        least = rows * (self.costs.of(rows + 1) / self.costs.of(rows) - 1)
        chosen = (0.0, *[least] * MAX_GUESSES)
        asks = [Ask(job, (_ALL if job.has_fixed_draft else chosen)[: job.most_guesses]) for job in jobs]
        return _noted(jobs, self._text_drafter.guess(asks).drafts)

    def _asks(
        self, drafter: NetworkDrafter, jobs: Sequence[Job], unsure: Sequence[Job], is_alone: bool
    ) -> dict[Job, Ask]:
        """What the drafter is to do for the jobs that decode, of which the `unsure` could use its guesses."""
        asks = {job: Ask(job, ()) for job in jobs if job.uses_drafter} if drafter.reads_hidden_states else {}
        outlook = self.record.outlook(len(jobs), self.costs.of)
        spare_tokens = _CATCH_UP_TOKENS
        for job in unsure:
            if not (job.has_fixed_draft or outlook.least_chances):
                continue
            lag = drafter.lag(job)
            if not (job.has_fixed_draft or self._is_worth_catching_up(job, lag, outlook.gain, len(jobs))):
                continue
            if is_alone or lag <= max(spare_tokens, MAX_GUESSES + 1):
                least_chances = _ALL if job.has_fixed_draft else outlook.least_chances
                asks[job] = Ask(job, least_chances[: job.most_guesses])
            elif spare_tokens > 0:
                asks[job] = Ask(job, least_chances=(), most_tokens=spare_tokens)
            spare_tokens -= lag
        return asks

    def _is_worth_catching_up(self, job: Job, lag: int, gain: float, jobs: int) -> bool:
        horizon = min(max(job.answered, _LEAST_HORIZON), job.max_tokens - job.answered)
        saved = horizon * (1 - 1 / gain) * self.costs.of(jobs) / jobs
        return saved > self.record.cost * (self.costs.of(jobs + lag) - self.costs.of(jobs))

    def _from_network(self, drafter: NetworkDrafter, asks: dict[Job, Ask]) -> dict[Job, Draft]:
        start = perf_counter()
        guessed = drafter.guess(list(asks.values()))
        seconds = perf_counter() - start
        drafts = _noted(list(asks), guessed.drafts)
        unit_seconds = self.costs.unit_seconds
        if drafts and unit_seconds:
            as_the_model = self._cost_of_rounds(drafts.values(), guessed.first_rows)
            self.record.note_cost(seconds / unit_seconds / as_the_model)
        return drafts

    def _cost_of_rounds(self, drafts: Iterable[Draft], first_rows: int) -> float:
        """What the rounds that made these drafts would have cost the model itself."""
        further_rows = Counter(round for draft in drafts for round in range(1, len(draft.tokens)))
        return self.costs.of(first_rows) + sum(map(self.costs.of, further_rows.values()))

    def _counts(self, drafts: dict[Job, Draft], rows: int, spent: float) -> dict[Job, int]:
        """How many of each draft's guesses to check, once `spent` is gone. The likeliest go first."""
        counts = dict.fromkeys(drafts, 0)
        tokens = float(rows)  # that the pass is expected to give
        candidates: list[tuple[float, Job]] = []
        for job, draft in drafts.items():
            if job.has_fixed_draft:
                counts[job] = len(draft.tokens)
                tokens += sum(draft.chances())
            else:
                candidates += [(chance, job) for chance in draft.chances()]
        candidates.sort(key=lambda candidate: -candidate[0])
        rows += sum(counts.values())

        best_speed = tokens / (spent + self.costs.of(rows))
        best_count = 0
        for count, (chance, _) in enumerate(candidates, start=1):
            tokens += chance - _DOUBT
            speed = tokens / (spent + self.costs.of(rows + count))
            if speed > best_speed:
                best_speed = speed
                best_count = count
        for _, job in candidates[:best_count]:
            counts[job] += 1
        return counts


def _is_sure(draft: Draft | None) -> bool:
    return draft is not None and draft.odds.chance(draft.evidence[0]) >= _SURE


def _noted(jobs: Sequence[Job], drafts: Sequence[Draft | None]) -> dict[Job, Draft]:
    """Each job keeps its draft, to learn from it whether or not a pass checks it."""
    found = {job: draft for job, draft in zip(jobs, drafts, strict=True) if draft}
    for job, draft in found.items():
        job.drafts.append(draft)
    return found
