"""Decides, for each step, who guesses for each job and how many of those guesses the pass checks.

It aims for the most tokens in a given time. Time counts in passes of one row. What it learns outlives the
jobs, and only ever changes their speed.
"""

from collections.abc import Container, Sequence
from itertools import takewhile

from intelgemm._engine.drafts.drafter import Ask
from intelgemm._engine.drafts.odds import Draft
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


class Drafting:
    def __init__(self, runner: Runner) -> None:
        machine = planner_of(runner.team).machine()
        self.costs = RowCosts(runner.network.parts, ridge_rows(machine, machine.isas[0], INT8))
        self._text_drafter = TextDrafter()

    def guesses(self, jobs: Sequence[Job], stops: Container[int], has_prompts: bool) -> dict[Job, list[int]]:
        """For the jobs that decode in a step. Beside prompts, only a fixed number of guesses is made."""
        for job in jobs:
            job.learn_from_drafts()
        guessing = [job for job in jobs if job.most_guesses and (job.has_fixed_draft or not has_prompts)]
        drafts = self._from_text(guessing, len(jobs)) if guessing else {}
        if not drafts:
            return {}
        counts = self._counts(drafts, len(jobs))
        return {
            job: list(takewhile(lambda token: token not in stops, drafts[job].tokens[:count]))
            for job, count in counts.items()
        }

    def _from_text(self, jobs: Sequence[Job], rows: int) -> dict[Job, Draft]:
        """`rows` is the number of jobs that decode."""
        # No guess with less of a chance could pay for its row.
        least = rows * (self.costs.of(rows + 1) / self.costs.of(rows) - 1)
        chosen = (0.0, *[least] * MAX_GUESSES)
        asks = [Ask(job, (_ALL if job.has_fixed_draft else chosen)[: job.most_guesses]) for job in jobs]
        return _noted(jobs, self._text_drafter.guess(asks))

    def _counts(self, drafts: dict[Job, Draft], rows: int) -> dict[Job, int]:
        """How many of each draft's guesses to check. It takes the likeliest, while they pay."""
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

        best_speed = tokens / self.costs.of(rows)
        best_count = 0
        for count, (chance, _) in enumerate(candidates, start=1):
            tokens += chance - _DOUBT
            speed = tokens / self.costs.of(rows + count)
            if speed > best_speed:
                best_speed = speed
                best_count = count
        for _, job in candidates[:best_count]:
            counts[job] += 1
        return counts


def _noted(jobs: Sequence[Job], drafts: Sequence[Draft | None]) -> dict[Job, Draft]:
    """Each job keeps its draft, to learn from it whether or not a pass checks it."""
    found = {job: draft for job, draft in zip(jobs, drafts, strict=True) if draft}
    for job, draft in found.items():
        job.drafts.append(draft)
    return found
