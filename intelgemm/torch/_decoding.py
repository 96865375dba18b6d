"""Runs a converted transformers model's `generate` on the decoder, which shares its packed weights."""

import copy
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from intelgemm._engine.decoder import Decoder, decoder_of
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.places import Folder
from intelgemm._files.tensors import DTYPES, Tensor
from intelgemm._files.weight import Weight
from intelgemm._graph.cache import Cache, common_length
from intelgemm._layers import tensors
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm.torch._modules import Int8Linear, Quantized

Model = TypeVar("Model", bound=nn.Module)

_NOT_GIVEN = ("inputs_embeds", "output_attentions", "output_hidden_states", "past_key_values")


class _Modules(Checkpoint):
    """A converted model, seen as a checkpoint. Nothing is copied."""

    holds_layers = True

    def __init__(self, model: Any) -> None:
        super().__init__(Folder(Path(type(model).__name__)))
        self._config: dict[str, Any] = model.config.to_dict()
        self._layers: dict[str, Linear] = {}
        self._floats = {name: tensors.to_numpy(name, value) for name, value in model.named_parameters()}
        for name, module in model.named_modules():
            if isinstance(module, Int8Linear):
                module.follow_biases()
                self._layers[name] = module.first_layer()
            elif isinstance(module, nn.Linear | Quantized):
                raise ValueError(f"use_decoder needs a dense, fully converted model, and {name} is not one")
            for key in module._buffers.keys() - module._non_persistent_buffers_set:
                self._floats[f"{name}.{key}"] = tensors.to_numpy(key, module._buffers[key])

    @property
    def config(self) -> dict[str, Any]:
        return self._config

    def side_file(self, name: str) -> dict[str, Any]:
        return {}

    def matrices(self) -> list[str]:
        floats = [name.removesuffix(".weight") for name, each in self._floats.items() if each.ndim == 2]
        return [*self._layers, *floats]

    def others(self) -> list[str]:
        return [name for name, each in self._floats.items() if each.ndim != 2]

    def read(self, name: str) -> Array | None:
        return self._floats.get(name)

    def tensor(self, name: str) -> Tensor:
        layer = self._layers.get(name.removesuffix(".weight"))
        values = self._floats.get(name, np.empty(0, np.int8))
        dtype = next(code for code, known in DTYPES.items() if known == values.dtype)
        return Tensor(self.place.path, name, dtype, (layer.oc, layer.ic) if layer else values.shape, 0)

    def weight(self, module: str) -> Weight:
        oc, ic = (tensor := self.tensor(f"{module}.weight")).shape
        return Weight(tensor, oc, ic, tensor.dtype, lambda rows: self._floats[tensor.name][rows])

    def embedding(self, module: str, dtype: Any) -> Array:
        return np.ascontiguousarray(self._floats[f"{module}.weight"])

    def linear(self, module: str, options: LayerOptions) -> Linear:
        if ((layer := self._layers[module]).team, layer.activations) != (options.team, options.activations):
            raise ValueError(f"use_decoder needs one team and one `activations`, and {module} differs")
        return layer

    def usable_weight(self, module: str) -> Weight:
        raise ValueError(f"use_decoder needs gate and up apart, and {module} joins them; use ig.Decoder.load")

    def require_room(self, team: Team, size: int) -> None:
        pass


def _decoder(model: Any) -> Decoder:
    layers = [module.first_layer() for module in model.modules() if isinstance(module, Quantized)]
    if not layers or not hasattr(model, "generation_config"):
        raise ValueError("use_decoder needs a transformers model from `quantize` or `from_pretrained`")
    return decoder_of(_Modules(model), LayerOptions(layers[0].team, layers[0].activations))


class Generate:
    """Stands in for a model's `generate`. transformers still samples and stops, on the decoder's logits."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        from transformers.modeling_outputs import CausalLMOutputWithPast

        # Built anew, which takes milliseconds, so that it has the weights of this moment.
        net, caches = _decoder(self._model), list[Cache]()

        @wraps(self._model.forward)
        def forward(
            input_ids: Any = None, attention_mask: Any = None, logits_to_keep: int = 1, **given: Any
        ) -> Any:
            _refuse_unsupported(given | {"logits_to_keep": logits_to_keep != 1}, "logits_to_keep")
            rows = input_ids
            if attention_mask is not None:
                rows = map(torch.masked_select, input_ids, attention_mask.bool())
            caches.extend(net.new_cache() for _ in range(len(input_ids) - len(caches)))
            new = []
            for cache, row in zip(caches, rows, strict=True):
                cache.truncate(common_length(cache, row[:-1].tolist()))  # the last token gives the logits
                new.append(row[len(cache) :].tolist())
            return CausalLMOutputWithPast(logits=torch.from_numpy(net.step(new, caches))[:, None])

        _refuse_unsupported(options, "position_ids", "assistant_model", "prompt_lookup_num_tokens")
        twin = copy.copy(self._model)
        vars(twin)["forward"] = forward
        # Without its cache, transformers passes all the tokens each time. Ours skips the known ones.
        return type(twin).generate(twin, *arguments, **options | {"use_cache": False})


def _refuse_unsupported(options: dict[str, Any], *more: str) -> None:
    for name in (*_NOT_GIVEN, *more):
        if options.get(name) is not None and options[name] is not False:
            raise ValueError(f"generate cannot take {name} on the decoder; call use_decoder(model, False)")


def use_decoder(model: Model, on: bool = True) -> Model:
    """Makes a converted model's `generate` run each token in one dispatch, as `ig.Decoder` does.

    Calling the model itself is unchanged. Its modules' hooks do not run during `generate`.
    """
    if on:
        _decoder(model)  # so that a model which cannot run is refused now
        vars(model)["generate"] = Generate(model)
    elif isinstance(vars(model).get("generate"), Generate):
        del vars(model)["generate"]
    return model
