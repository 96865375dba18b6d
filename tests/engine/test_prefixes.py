"""What later requests reuse, and the memory that this takes. The engine runs on the test's own thread."""

from itertools import count

import networks
import numpy as np
import pytest

from intelgemm._engine import decoder
from intelgemm._engine.job import Job
from intelgemm._engine.prefixes import PrefixCache
from intelgemm._engine.requests import Request, Token
from intelgemm._models.generation import TokenRules

PLAIN = networks.SIZES
CONFIGS = {"keys": PLAIN, "window": networks.GEMMA, "recurrent": networks.HYBRID}
RANDOM = np.random.default_rng(0)


def tokens(length):
    return RANDOM.integers(1, 100, length).tolist()


@pytest.fixture(scope="module", params=CONFIGS)
def net(request, tmp_path_factory):
    config = CONFIGS[request.param] | {"max_position_embeddings": 5000}
    return networks.load(networks.write(tmp_path_factory.mktemp("model"), config))


@pytest.fixture(scope="module")
def plain_net(tmp_path_factory):
    return networks.load(networks.write(tmp_path_factory.mktemp("model"), PLAIN))


def engine_of(net, cache_bytes=1 << 30):
    return decoder.engine_of(net, TokenRules(), cache_bytes)


def answers(engine, prompts, max_tokens=3, after_each_step=lambda: None):
    """For each prompt, its tokens and how many of its own were cached."""
    jobs = {Job(Request(prompt, max_tokens)): [] for prompt in prompts}
    for job in jobs:
        engine.fit(job)
        engine.add(job)
    while not engine.is_idle:
        for job, event in engine.step():
            if isinstance(event, Token):
                jobs[job].append(event.token)
        after_each_step()
    return [(answer, job.cached_tokens) for job, answer in jobs.items()]


def test_instructions_before_several_documents_are_prefilled_once(net):
    engine, instructions = engine_of(net), tokens(1500)
    prompts = [[*instructions, index + 100, *tokens(1200)] for index in range(3)]
    got = [answers(engine, [prompt])[0] for prompt in prompts]
    assert [answer for answer, _ in got] == [list(net.generate(each, max_new_tokens=3)) for each in prompts]
    assert (got[1][1] > 400, got[2][1]) == (True, 1500)


def test_instructions_outlive_the_later_turns_of_a_chat(net):
    engine, instructions = engine_of(net), tokens(300)
    answers(engine, [[*instructions, 100, *tokens(300)]])
    chat = [*instructions, 101, *tokens(300)]
    for _ in range(4):
        ((answer, _),) = answers(engine, [chat])
        chat = chat + answer + tokens(200)
    assert answers(engine, [[*instructions, 102]])[0][1] == 300


def test_all_that_is_held_stays_within_the_limit(net):
    limit = int(2.5 * engine_of(net).bytes_for(1400))
    engine, shared = engine_of(net, limit), tokens(700)
    prompts = [shared[: 100 * index] + tokens(600) for index in range(8)]

    def check():
        for job in engine.scheduler.running:
            assert job.cache is None or job.cache.nbytes <= engine.bytes_for(job.length)
        running = sum(job.cache.nbytes for job in engine.scheduler.running if job.cache)
        assert running + engine.prefixes.nbytes <= limit

    got = answers(engine, prompts, 150, check)
    assert [answer for answer, _ in got] == [list(net.generate(each, max_new_tokens=150)) for each in prompts]


def test_the_prefix_that_was_used_last_stays(plain_net):
    engine = engine_of(plain_net, 4 * engine_of(plain_net).bytes_for(100))
    first, second, third, fourth = ([index, *tokens(99)] for index in range(4))
    cached = [
        answers(engine, [prompt])[0][1] for prompt in (first, second, third, first, fourth, first, second)
    ]
    assert cached == [0, 0, 0, 99, 0, 99, 0]


def test_a_prefix_that_another_prompt_starts_from_outlives_a_newer_one(plain_net):
    prefixes = PrefixCache(takes_waypoints=False)
    older, newer = ([index, *tokens(99)] for index in range(2))
    for prompt in (older, newer):
        cache = plain_net.new_cache()
        prefixes.start(cache, scope=None, prompt_tokens=len(prompt), shared=0)
        plain_net(prompt, cache)
        prefixes.finish(cache)

    prefixes.longest([*older[:90], 100], scope=None)
    prefixes.shrink(prefixes.nbytes - 1)

    assert [prefixes.longest(prompt, scope=None).shared for prompt in (older, newer)] == [99, 0]


def test_many_prompts_are_kept_while_there_is_room(plain_net):
    engine = engine_of(plain_net)
    prompts = [[index, *tokens(19)] for index in range(20)]
    answers(engine, prompts)
    assert [cached for _, cached in answers(engine, prompts)] == [19] * 20


def test_jobs_that_were_set_aside_go_on_past_where_they_part(net):
    engine, shared, steps = engine_of(net, int(2.6 * engine_of(net).bytes_for(900))), tokens(200), count()
    prompts = [shared + tokens(100) for _ in range(4)]

    def check():
        assert next(steps) < 5000

    got = answers(engine, prompts, 740, check)
    assert [answer for answer, _ in got] == [list(net.generate(each, max_new_tokens=740)) for each in prompts]
