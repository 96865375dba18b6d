"""A prompt's log probabilities, and answers of a given length."""

from concurrent.futures import ThreadPoolExecutor

import networks
import numpy as np
import pytest
import talkers
from talkers import END

import intelgemm as ig

HYBRID = networks.HYBRID | {"vocab_size": 288, "eos_token_id": END}


@pytest.fixture(scope="module", params=[talkers.CONFIG, HYBRID], ids=["keys", "recurrent"])
def folder(request, tmp_path_factory):
    return talkers.write(tmp_path_factory.mktemp("model"), request.param | {"max_position_embeddings": 512})


def scores_by_the_decoder(net, prompt):
    logits = net(prompt, net.new_cache(), all_logits=True).astype(np.float64)
    return (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(len(prompt) - 1), prompt[1:]]


@pytest.mark.parametrize("length", [1, 2, 150])
def test_echo_scores_each_token_even_after_a_cached_prefix(folder, length):
    llm = ig.LLM(folder)
    prompt = np.random.default_rng(0).integers(0, 256, length).tolist()
    plain = llm.generate(prompt, max_tokens=4)
    answer = llm.generate(prompt, max_tokens=4, echo=True, top_logprobs=2)
    first, *others = answer.prompt_logprobs
    assert (plain.prompt_logprobs, first, answer.tokens) == (None, None, plain.tokens)
    assert [(each.token, len(each.top)) for each in others] == [(token, 2) for token in prompt[1:]]
    assert [each.logprob for each in others] == pytest.approx(
        scores_by_the_decoder(llm.decoder, prompt), abs=1e-5
    )


def test_scores_do_not_depend_on_the_load(folder):
    llm = ig.LLM(folder)
    tight = ig.LLM(folder, cache_bytes=int(2.5 * llm._service.worker.engine.bytes_for(130)))
    prompts = [[7] * 40 + list(range(count, 2 * count)) for count in range(10, 90, 10)]

    def scored(model, prompt):
        answer = model.generate(prompt, echo=True, max_tokens=len(prompt) % 3 * 40, ignore_eos=True)
        return answer.prompt_logprobs, answer.tokens

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(scored, [tight] * 8, prompts)) == [scored(llm, each) for each in prompts]


@pytest.mark.parametrize("draft", [0, 3])
def test_min_tokens_and_ignore_eos(folder, draft):
    def generate(**options):
        answer = ig.LLM(folder).generate(
            "aaaa", max_tokens=9, logit_bias={END: 100, 97: 50}, draft=draft, **options
        )
        return answer.tokens, answer.finish_reason

    assert generate() == ([END], "stop")
    assert generate(min_tokens=5) == ([97] * 5 + [END], "stop")
    assert generate(ignore_eos=True) == ([END] * 9, "length")
