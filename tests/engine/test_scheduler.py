"""The scheduler alone. A token takes a byte here."""

import random
from dataclasses import dataclass, field

import pytest

from intelgemm._engine.scheduler import Scheduler


@dataclass(eq=False)
class Job:
    length: int
    uncached: int = 0
    group: object = field(default_factory=object)


def scheduled(limit, *jobs, **options):
    scheduler = Scheduler(limit, lambda tokens: tokens, **options)
    for job in jobs:
        scheduler.add(job)
    scheduler.schedule()
    return scheduler


def test_a_job_that_fits_overtakes_one_that_waits_for_an_older():
    first, second, small = Job(60), Job(60), Job(5)
    scheduler = scheduled(100, first, second, small)
    assert (scheduler.running, scheduler.free_bytes) == ([first, small], 35)


def test_jobs_start_in_the_order_in_which_they_came():
    jobs = [Job(1) for _ in range(5)]
    assert scheduled(100, *jobs, max_running=3).running == jobs[:3]


def test_nobody_overtakes_the_oldest():
    first, large, small, later = Job(10), Job(100), Job(5), Job(5)
    scheduler = scheduled(100, first, large, small)
    scheduler.remove(first)
    scheduler.add(later)
    scheduler.schedule()
    assert scheduler.running == [small]
    scheduler.remove(small)
    scheduler.schedule()
    assert scheduler.running == [large]


def test_a_request_for_many_answers_does_not_take_every_place():
    many, other = [Job(1, group="many") for _ in range(16)], Job(1)
    assert scheduled(100, *many, other, max_running=3).running == [many[0], other, many[1]]


def test_the_youngest_is_set_aside_and_comes_back_before_later_ones():
    old, young, later = Job(40), Job(40), Job(61)
    scheduler = scheduled(100, old, young)
    old.length = 61
    scheduler.add(later)
    assert (scheduler.schedule(), scheduler.running) == ([young], [old])
    scheduler.remove(old)
    scheduler.schedule()
    assert scheduler.running == [young]


def test_prompts_are_prefilled_in_turns_by_age_and_by_length():
    long, middle, short = Job(9, 9), Job(5, 5), Job(1, 1)
    scheduler = scheduled(100, middle, long, short)
    orders = [scheduler.prefill_order([short, long, middle]) for _ in range(2)]
    assert orders == [[middle, long, short], [short, middle, long]]


@pytest.mark.parametrize("seed", range(5))
def test_under_endless_load_the_limit_holds_and_every_job_ends(seed):
    draws, scheduler, ends, came = random.Random(seed), scheduled(100, max_running=6), {}, {}
    for step in range(5000):
        while len(ends) < 12:
            job = Job(draws.choice([1, 1, 2, 5, 30, 90]), group=draws.randrange(4))
            ends[job], came[job] = job.length + draws.randint(1, 10), step
            scheduler.add(job)
        scheduler.schedule()
        assert 0 < sum(job.length for job in scheduler.running) <= 100
        for job in scheduler.running.copy():
            job.length += 1
            if job.length == ends[job]:
                scheduler.remove(job)
                del ends[job]
        assert step - min(map(came.get, ends)) < 250
