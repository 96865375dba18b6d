"""A network's named inputs and outputs, and the programs that it keeps."""

import families
import networks
import numpy as np
import pytest
import torch
from networks import CONFIG, HYBRID, tokens
from reference import assert_same_bits, relative_error

import intelgemm as ig
from intelgemm._engine.decoder import runner_of
from intelgemm._graph.steps import linear
from intelgemm._graph.values import join

EMBEDDING = "model.embed_tokens"


def runner(folder, config=CONFIG, threads=2, **options):
    return runner_of(networks.load(networks.write(folder, config), threads, **options))


@pytest.mark.parametrize(("activations", "tolerance"), [("int8x2", 0.02), ("int8+", 0.1)])
def test_outputs_are_what_transformers_modules_get(activations, tolerance, tmp_path):
    """Balancing divides a norm's weights by up to 8, which must not show."""
    model = families.build("llama", {})
    model.save_pretrained(tmp_path)
    modules = {
        "hidden_states": "lm_head",
        **{
            f"model.layers.1.{name}.input": f"model.layers.1.{name}"
            for name in ("self_attn.k_proj", "self_attn.o_proj", "mlp")
        },
    }
    wanted = {}
    for name, module in modules.items():
        model.get_submodule(module).register_forward_pre_hook(
            lambda _, inputs, name=name: wanted.update({name: inputs[0][0].numpy()})
        )
    with torch.no_grad():
        model(torch.tensor([families.TEXT]))

    run = runner_of(ig.Decoder.load(tmp_path, activations=activations))
    _, got = run.run_with([families.TEXT], [run.new_cache()], [1], outputs=list(modules))
    for name in modules:
        assert relative_error(got[name][:, 0], wanted[name]) < tolerance, name


def test_the_default_head_does_not_round_its_input_to_8_bits(tmp_path):
    """Then the logits are a linear function of the hidden states, whatever the weights were rounded to."""
    run = runner(tmp_path)
    logits, outputs = run.run_with([tokens(400)], [run.new_cache()], [400], outputs=["hidden_states"])
    hidden = outputs["hidden_states"][:, 0].astype(np.float64)
    fitted = hidden @ np.linalg.lstsq(hidden, logits, rcond=None)[0]
    assert relative_error(fitted, logits) < 2e-4


def test_outputs_change_no_logit_and_do_not_depend_on_the_batch(tmp_path):
    run = runner(tmp_path)
    names = list(run.network.output_shapes)
    texts = [tokens(300), tokens(5)]  # they take two passes
    plain = run.run(texts, [run.new_cache(), run.new_cache()], [2, 2])
    logits, together = run.run_with(texts, [run.new_cache(), run.new_cache()], [2, 2], outputs=names)
    assert_same_bits(logits, plain)

    alone = [run.run_with([text], [run.new_cache()], [0], outputs=names)[1] for text in texts]
    for name in names:
        assert_same_bits(together[name], np.concatenate([outputs[name] for outputs in alone]))


def test_rows_in_the_place_of_the_embedding(tmp_path):
    run = runner(tmp_path)
    text = tokens(300)
    rows = networks.tensors_of(CONFIG)[f"{EMBEDDING}.weight"][text]
    got, _ = run.run_with([[0] * 300], [run.new_cache()], [300], inputs={EMBEDDING: rows})
    assert_same_bits(got, run.run([text], [run.new_cache()], [300]))


def test_a_network_takes_anothers_hidden_states(tmp_path, monkeypatch):
    def drafter(model):
        both = join(model.embed(model.root.embedding), model.input("target", CONFIG["hidden_size"]))
        return model.head(linear(both, model.root.mix, model.hidden), model.root.head)

    networks.register(monkeypatch, "drafter", drafter)
    config = {"model_type": "drafter", "hidden_size": 32, "num_hidden_layers": 1}
    config |= {"vocab_size": CONFIG["vocab_size"], "max_position_embeddings": 100}
    tensors = {name: networks.exact_in_int8(values) for name, values in networks.tensors_of(config).items()}
    second = runner_of(networks.load(networks.write(tmp_path / "b", config, tensors), activations="int8x2"))
    first = runner(tmp_path / "a")
    text = tokens(9)

    _, outputs = first.run_with([text], [first.new_cache()], [0], outputs=["hidden_states"])
    hidden = outputs["hidden_states"][:, 0]
    got, _ = second.run_with([text], [second.new_cache()], [9], inputs={"target": hidden})
    both = np.hstack([tensors["embedding.weight"][text], hidden])
    assert relative_error(got, both @ tensors["mix.weight"].T @ tensors["head.weight"].T) < 0.001
    with pytest.raises(ValueError, match="needs its input target"):
        second.run([text], [second.new_cache()], [1])


def test_tokens_that_run_again_have_no_rows_in_an_output(tmp_path):
    run = runner(tmp_path, HYBRID)
    text = tokens(200)
    cache = run.new_cache()
    _, wanted = run.run_with([text], [cache], [0], outputs=["hidden_states"])
    cache.truncate(50)  # the recurrent state is lost
    _, got = run.run_with([text[50:53]], [cache], [0], outputs=["hidden_states"])
    assert_same_bits(got["hidden_states"], wanted["hidden_states"][50:53])


def test_given_rows_are_never_made_up_from_tokens(tmp_path):
    run = runner(tmp_path, HYBRID)
    cache = run.new_cache()
    run.run_with([[0] * 200], [cache], [0], inputs={EMBEDDING: np.ones((200, CONFIG["hidden_size"]))})
    cache.truncate(50)
    with pytest.raises(ValueError, match="came from an input"):
        run.run([[1]], [cache], [1])
    assert len(cache) == 50


@pytest.mark.parametrize(
    ("exchange", "cause"),
    [
        ({"outputs": ["hidden_state"]}, "no output called 'hidden_state'; the closest is 'hidden_states'"),
        ({"inputs": {"x": np.ones((2, 80))}}, "no input called 'x'"),
        ({"inputs": {EMBEDDING: np.ones((3, 80))}}, r"must have shape \[2, 80\], got \[3, 80\]"),
    ],
)
def test_a_wrong_name_or_shape(exchange, cause, tmp_path):
    run = runner(tmp_path)
    with pytest.raises(ValueError, match=cause):
        run.run_with([[1, 2]], [run.new_cache()], [1], **exchange)


def test_decoders_on_one_team_keep_a_program_for_each_number_of_rows(tmp_path):
    team = ig.Team(2)
    configs = {"a": CONFIG, "b": networks.LATENT}
    folders = [networks.write(tmp_path / name, config) for name, config in configs.items()]
    nets = [ig.Decoder.load(folder, team=team) for folder in folders]
    caches = [net.new_cache() for net in nets]
    text = tokens(56)
    got = [[], []]

    def turn():
        for rows in (1, 4, 2):
            for net, cache, logits in zip(nets, caches, got, strict=True):
                logits.append(net(text[len(cache) :][:rows], cache, all_logits=True))
        return [runner_of(net).network.native.programs_built() for net in nets]

    turn()
    built = turn()  # the first turn may also have moved the memory that they share
    assert [turn() for _ in range(6)] == [built] * 6
    for folder, logits in zip(folders, got, strict=True):
        assert_same_bits(np.concatenate(logits), networks.all_logits(networks.load(folder), text))


@pytest.mark.parametrize("config", [CONFIG, networks.INDEXED, networks.HYBRID, networks.SHARED_KEYS])
def test_no_sharing_of_rows_and_no_length_builds_a_program_again(tmp_path, config):
    net = networks.load(networks.write(tmp_path, config), threads=2)
    native = runner_of(net).network.native
    texts = [tokens(400, seed) for seed in range(3)]
    wanted = [networks.all_logits(net, text) for text in texts]
    caches = [net.new_cache() for _ in texts]
    built = []
    for rows in [(6,), (1, 5), (3, 3), (2, 2, 2), (4, 1, 1)] * 24:
        starts = [len(cache) for cache in caches]
        lists = [text[start:][:count] for text, start, count in zip(texts, starts, rows, strict=False)]
        for index, got in enumerate(net.step(lists, caches[: len(rows)], all_logits=True)):
            assert_same_bits(got, wanted[index][starts[index] :][: rows[index]])
        built.append(native.programs_built())
    assert built[-1] == built[4]


def test_more_shapes_than_a_network_keeps(tmp_path):
    net = networks.load(networks.write(tmp_path, networks.LATENT), 2)
    cuts = np.cumsum([*range(1, 13), 300, *range(12, 0, -1)]).tolist()
    text = tokens(cuts[-1] + 1)
    assert_same_bits(networks.all_logits(net, text, cuts), networks.all_logits(net, text))
