"""A head whose norm has uneven weights."""

import networks
import numpy as np
from reference import relative_error

from intelgemm._engine.decoder import runner_of
from intelgemm._weights import balance


def test_balancing_lessens_its_error(tmp_path, monkeypatch):
    config = networks.CONFIG | {"hidden_size": 256}
    tensors = networks.tensors_of(config)
    tensors["model.norm.weight"][:] = np.where(np.arange(256) % 32 == 0, 30, 1)
    folder = networks.write(tmp_path, config, tensors)

    def error():
        runner = runner_of(networks.load(folder))
        logits, outputs = runner.run_with(
            [networks.tokens(20)], [runner.new_cache()], [20], outputs=["hidden_states"]
        )
        return relative_error(logits, outputs["hidden_states"][:, 0] @ tensors["lm_head.weight"].T)

    balanced = error()
    monkeypatch.setattr(balance, "head_factors", balance.outlier_factors)
    assert balanced < 0.6 * error()
