"""Small random models with a prediction layer or an assistant, as published, and their references."""

import json
import re
from copy import deepcopy

import families
import models
import torch
import transformers
from safetensors.torch import load_file, save_file

WITH_A_LAYER = ["deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"]
WITH_A_LAYER += ["qwen3_next", "qwen3_5", "qwen3_5_moe"]
WITH_AN_ASSISTANT = ["gemma4", "gemma4 with experts"]
QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}


class Predicting:
    """A model, and its prediction layer as an ordinary model of one layer with three modules before it."""

    def __init__(self, family):
        kind, settings = families.FAMILIES[family]
        self.is_qwen = family.startswith("qwen")
        if self.is_qwen:  # transformers takes the kind of its norms from the last layer
            settings = settings | {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
        self.model = families.build(kind, settings)
        one_layer = {"layer_types": ["full_attention"]} if self.is_qwen else {"first_k_dense_replace": 0}
        one_layer |= {"indexer_types": ["full"]} if "indexer_types" in settings else {}
        one_layer |= {"mlp_layer_types": ["sparse"]} if family == "glm4_moe_lite" else {}
        self.block = families.build(kind, settings | one_layer | {"num_hidden_layers": 1})
        size = self.model.config.hidden_size
        norm = type(self.model.model.norm)
        parts = {name: norm(size, eps=self.model.config.rms_norm_eps) for name in ("enorm", "hnorm")}
        self.parts = torch.nn.ModuleDict(parts | {"eh_proj": torch.nn.Linear(2 * size, size, bias=False)})
        generator = torch.Generator().manual_seed(1)
        for part in parts.values():
            part.weight.data += torch.rand(size, generator=generator) - 0.5
        integers = torch.randint(-127, 128, (size, 2 * size), generator=generator)
        self.parts.eh_proj.weight.data = integers.index_fill(1, torch.tensor(0), 127) / 1024  # exact in int8

    def _layers_tensors(self, folder):
        self.block.save_pretrained(folder)
        block = load_file(folder / "model.safetensors")
        own = dict(self.parts.state_dict()) | {"shared_head.norm.weight": block["model.norm.weight"]}
        inner = {name.removeprefix("model.layers.0."): block[name] for name in block if ".layers.0." in name}
        if self.is_qwen:
            renamed = {f"mtp.{QWEN_NAMES[name.removesuffix('.weight')]}.weight": own[name] for name in own}
            return renamed | {f"mtp.layers.0.{name}": tensor for name, tensor in inner.items()}
        own["embed_tokens.weight"] = self.model.model.embed_tokens.weight.data.clone()
        own["shared_head.head.weight"] = self.model.lm_head.weight.data.clone()
        layer = f"model.layers.{self.model.config.num_hidden_layers}"
        return {f"{layer}.{name}": tensor for name, tensor in (own | inner).items()}

    def save(self, folder):
        layer = self._layers_tensors(folder)
        self.model.save_pretrained(folder)
        save_file(load_file(folder / "model.safetensors") | layer, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        if self.is_qwen:
            config["mtp_num_hidden_layers"] = 1
        else:
            config |= {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid"}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @torch.no_grad()
    def hidden_states(self, text):
        return self.model.model(torch.tensor([text])).last_hidden_state

    @torch.no_grad()
    def estimates(self, next_tokens, hidden):
        """The layer's results after its last norm, by the formula."""
        embedded = self.model.model.embed_tokens(torch.tensor([next_tokens]))
        both = torch.cat([self.parts.enorm(embedded), self.parts.hnorm(hidden)], dim=-1)
        return self.block.model(inputs_embeds=self.parts.eh_proj(both)).last_hidden_state

    @torch.no_grad()
    def logits(self, estimates):
        return self.model.lm_head(estimates)[0].numpy()

    @torch.no_grad()
    def transformers_logits(self, text):
        """Those after the text, by transformers' own prediction layer."""
        model = deepcopy(self.model)
        config = model.config
        config.num_mtp_layers = 1
        if self.is_qwen:
            config.mtp_layer_types = ["full_attention"]
        config.mtp_mlp_layer_types = ["sparse"]
        mtp = transformers.modeling_layers.MtpModel(model, 1).eval()
        (layer,) = mtp.layers
        layer.mtp_block.load_state_dict(self.block.model.layers[0].state_dict())
        layer.post_norm.load_state_dict(self.block.model.norm.state_dict())
        layer.load_state_dict(self.parts.state_dict(), strict=False)
        positions = torch.arange(1, len(text))[None]
        hidden = self.hidden_states(text[:-1])
        return mtp(torch.tensor([text[1:]]), hidden, None, positions, None)[1][0, 0].numpy()


class Assisted:
    """Gemma 4 and its assistant."""

    def __init__(self, family, **options):
        kind, settings = families.FAMILIES[family]
        self.model = families.build(kind, settings)
        of_the_model = re.compile("expert|moe|per_layer|shared|double|softcap")
        text = {name: value for name, value in settings.items() if not of_the_model.search(name)}
        text |= {"hidden_size": 40, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
        config = transformers.Gemma4AssistantConfig(
            text_config=families.SIZES | text, backbone_hidden_size=self.model.config.hidden_size, **options
        )
        self.assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
        clusters = self.assistant.masked_embedding
        self.assistant.masked_embedding = None  # it has integers
        models.lively(self.assistant)
        models.lively(self.assistant.model)  # which knows Gemma's norms
        self.assistant.masked_embedding = clusters

    def save(self, folder):
        """Returns the folders of the two."""
        self.model.save_pretrained(folder)
        assistants = folder.with_name(f"mtp-{folder.name}")
        self.assistant.save_pretrained(assistants)
        return folder, assistants

    @torch.no_grad()
    def guesses(self, text, count):
        """The logits of so many greedy guesses after the text."""
        body = self.model.model
        cache = body(torch.tensor([text[:-2]])).past_key_values
        last = body(torch.tensor([text[-2:-1]]), cache=cache, return_shared_kv_states=True)
        hidden = last.last_hidden_state
        token = text[-1]
        rows = []
        for _ in range(count):
            both = torch.cat([body.embed_tokens(torch.tensor([[token]])), hidden], dim=-1)
            position = torch.tensor([[len(text) - 1]])
            result = self.assistant(
                inputs_embeds=both, position_ids=position, shared_kv_states=last.shared_kv_states
            )
            hidden = result.last_hidden_state
            rows.append(result.logits[0, 0].numpy())
            token = int(rows[-1].argmax())
        return rows
