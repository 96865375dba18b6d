"""Runs a converted transformers model's `generate` on the decoder, which shares its packed weights."""

import copy
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from intelgemm._base.checks import Json
from intelgemm._engine.decoder import Decoder, decoder_around
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.places import Folder
from intelgemm._files.tensors import DTYPES, Tensor
from intelgemm._files.weight import Weight
from intelgemm._graph.cache import Cache, common_length
from intelgemm._layers import tensors
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._models.generation import TokenRules
from intelgemm._models.loading import declaration_of, prepare_into
from intelgemm._weights.packing import with_activations
from intelgemm._weights.parameters import Matrix, Role
from intelgemm._weights.prepared import Table
from intelgemm._weights.recipe import Recipe
from intelgemm._weights.stores import PackedWeights
from intelgemm._weights.unrounded import Unrounded
from intelgemm.torch._modules import Int8Linear, Quantized

Model = TypeVar("Model", bound=nn.Module)

_NOT_GIVEN = ("inputs_embeds", "output_attentions", "output_hidden_states", "past_key_values")


class _Modules(Checkpoint):
    """A converted model, seen as a checkpoint. Nothing is copied."""

    def __init__(self, model: Any) -> None:
        self._name = Path(type(model).__name__)
        super().__init__(Folder(self._name))
        self._config: Json = model.config.to_dict()
        self.layers: dict[str, Linear] = {}
        self.floats = {name: tensors.to_numpy(name, value) for name, value in model.named_parameters()}
        for name, module in model.named_modules():
            if isinstance(module, Int8Linear):
                module.follow_biases()
                self.layers[name] = module.first_layer()
            elif isinstance(module, nn.Linear | Quantized):
                raise ValueError(f"use_decoder needs a dense, fully converted model, and {name} is not one")
            for key in module._buffers.keys() - module._non_persistent_buffers_set:
                self.floats[f"{name}.{key}"] = tensors.to_numpy(key, module._buffers[key])

    @property
    def config(self) -> Json:
        return self._config

    def matrices(self) -> list[str]:
        floats = [name.removesuffix(".weight") for name, values in self.floats.items() if values.ndim == 2]
        return [*self.layers, *floats]

    def others(self) -> list[str]:
        return [name for name, values in self.floats.items() if values.ndim != 2]

    def read(self, name: str) -> Array | None:
        return self.floats.get(name)

    def tensor(self, name: str) -> Tensor:
        if name not in self.floats:
            layer = self.layers[name.removesuffix(".weight")]
            return Tensor(self._name, name, "I8", (layer.oc, layer.ic), offset=0)
        values = self.floats[name]
        dtype = next(code for code, known in DTYPES.items() if known == values.dtype)
        return Tensor(self._name, name, dtype, values.shape, offset=0)

    def weight(self, module: str) -> Weight:
        tensor = self.tensor(f"{module}.weight")

        def floats(rows: slice) -> Array:
            whole = self.layers[module].to_float() if module in self.layers else self.floats[tensor.name]
            return whole[rows]

        return Weight(tensor, tensor.shape[0], tensor.shape[1], tensor.dtype, floats)


class _SharedWeights(PackedWeights):
    """It takes a converted model's own layers and embedding, in place of packing new ones."""

    def __init__(self, modules: _Modules, options: LayerOptions) -> None:
        super().__init__(options.activations, options.team)
        self._modules = modules

    def require_room(self, size: int, what: str) -> None:
        pass

    def add(self, matrix: Matrix, unrounded: Unrounded) -> None:
        if matrix.role is Role.EMBEDDING:
            floats = self._modules.floats[unrounded.weight.tensor.name]
            self.add_unpacked(matrix, Table(np.ascontiguousarray(floats)))
        elif matrix.role.is_linear:
            self.layers[matrix] = with_activations(self._layer(matrix), unrounded.holding.activations)
        else:
            super().add(matrix, unrounded)

    def _layer(self, matrix: Matrix) -> Linear:
        module = matrix.module
        if matrix.half is not None:
            raise ValueError(
                f"use_decoder needs gate and up apart, and {module} joins them; use ig.Decoder.load"
            )
        layer = self._modules.layers[module]
        if (layer.team, layer.activations) != (self.team, self.activations):
            raise ValueError(f"use_decoder needs one team and one `activations`, and {module} differs")
        return layer


def _decoder(model: Any) -> Decoder:
    layers = [module.first_layer() for module in model.modules() if isinstance(module, Quantized)]
    if not layers or not hasattr(model, "generation_config"):
        raise ValueError("use_decoder needs a transformers model from `quantize` or `from_pretrained`")
    options = LayerOptions(layers[0].team, layers[0].activations)
    modules = _Modules(model)
    declaration = declaration_of(modules)
    weights = _SharedWeights(modules, options)
    prepare_into(weights, declaration, modules, Recipe.of_model(options))
    return decoder_around(declaration.bind(weights), options, TokenRules())  # transformers stops by itself


class Generate:
    """Stands in for a model's `generate`. transformers still samples and stops, on the decoder's logits."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        from transformers.modeling_outputs import CausalLMOutputWithPast

        # Built anew, which takes milliseconds, so that it has the weights of this moment.
        net = _decoder(self._model)
        caches: list[Cache] = []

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
