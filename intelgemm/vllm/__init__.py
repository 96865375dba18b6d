"""A vLLM plugin: `vllm serve MODEL --quantization intelgemm`. vLLM finds it by its entry point."""

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes. It changes nothing for other quantization methods."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from intelgemm.vllm._config import NAME, Config

    register_quantization_config(NAME)(Config)
