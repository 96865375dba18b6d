"""A model's settings. Each must be read or known to be harmless, so that none is ignored by mistake."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._files import harmless
from intelgemm._files.audit import QUANTIZATION_KEYS
from intelgemm._files.overrides import how_to_drop

_Value = TypeVar("_Value")

# Before there was a generation_config.json, these stood in config.json.
OLDER_SETTINGS = """max_length min_length do_sample early_stopping top_k top_p temperature diversity_penalty
repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size forced_bos_token_id forced_eos_token_id
num_beams num_beam_groups num_return_sequences typical_p length_penalty suppress_tokens begin_suppress_tokens
bad_words_ids""".split()
# They concern training, the writing program or text generation, and change no logit.
_HARMLESS = """
auto_map transformers_version transformers.js_config
is_llama_config dtype torch_dtype use_cache attn_implementation _attn_implementation
_attn_implementation_autoset _flash_attn_2_enabled initializer_range attention_dropout pretraining_tp
gradient_checkpointing ep_size router_aux_loss_coef router_jitter_noise aux_loss_alpha seq_aux return_dict
output_router_logits output_attentions output_hidden_states output_scores return_dict_in_generate id2label
label2id problem_type chunk_size_feed_forward torchscript use_bfloat16 tf_legacy_loss tokenizer_class prefix
finetuning_task task_specific_params cache_implementation remove_invalid_values resid_pdrop embd_pdrop
init_method max_sequence_length _from_model_config num_logits_to_keep pad_token""".split()
_HARMLESS += OLDER_SETTINGS  # _models/generation.py applies or names these
_HARMLESS += "mamba_ssm_dtype", "moe_router_dtype"  # the decoder has float32 for both
_HARMLESS += QUANTIZATION_KEYS  # the checkpoint's reader accounts for these
# These change nothing only while they have these values.
_OFF = """is_encoder_decoder add_cross_attention tie_encoder_decoder rope_interleaved use_mrope attention_bias
mlp_bias use_sliding_window use_bidirectional_attention""".split()
_NEUTRAL: dict[str, list[Any]] = {name: [False] for name in _OFF} | {"is_decoder": [False, True]}
_NEUTRAL |= {"is_causal": [True], "partial_rotary_factor": [1]}


def refusal(place: object, problem: str) -> ValueError:
    others = "intelgemm.torch, which uses transformers, or with llama.cpp"
    return ValueError(f"{place}: {problem}. Models that ig.Decoder refuses may run with {others}")


class Settings:
    """Each reading method checks one setting and notes it as read.

    A setting that is null counts as one that is not there. A default of None makes it required.
    """

    def __init__(self, place: object, values: Json, prefix: str = "") -> None:
        """`place` and `prefix` are for errors: the checkpoint, and the path to a group of settings."""
        self._place = place
        self._prefix = prefix
        self.values = values
        self.unread = dict(values)
        self.sizes: dict[str, int] = {}  # those that have been read, defaults included
        self._groups: dict[str, Settings] = {}
        self._applied: Json = {}  # those that have been read, defaults included
        self._contradicted: set[str] = set()  # they differ from what the architecture always does

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def is_null(self, name: str) -> bool:
        """Whether it is there and null, which for some settings means more than leaving it out."""
        return name in self.values and self.values[name] is None

    def error(self, problem: str) -> ValueError:
        return refusal(self._place, problem)

    def skip(self, *names: str) -> None:
        """Accepts any value of these settings."""
        for name in names:
            self.unread.pop(name, None)

    def expect(self, **only: object) -> None:
        """Accepts settings that spell out what an architecture always does. Another value stays unread."""
        self.skip(*(name for name, value in only.items() if self.values.get(name) == value))
        self._contradicted.update(name for name in only if name in self.unread)
        self._applied |= only

    def assume(self, defaults: Mapping[str, object]) -> None:
        """Gives defaults that win over those of the functions which read the settings."""
        self.values = {**defaults, **self.values}

    def replace(self, name: str, value: object) -> None:
        """Later reads see this value in place of the file's."""
        self.values = self.values | {name: value}

    def _read(self, name: str, default: object, check: Callable[[str, Any], _Value]) -> _Value:
        self.skip(name)
        if name not in self and default is None:
            raise self.error(f"the setting {self._prefix}{name} is missing")
        self._applied[name] = self.values[name] if name in self else default
        try:
            return check(f"the setting {self._prefix}{name}", self._applied[name])
        except (TypeError, ValueError) as error:
            raise self.error(f"{error!s:.300}") from None

    def size(self, name: str, default: int | None = None, low: int = 1, high: int = _core.MAX_IC) -> int:
        self.sizes[name] = self._read(name, default, partial(checks.integer, low=low, high=high))
        return self.sizes[name]

    def number(self, name: str, default: float | None = None, low: float = 1e-30) -> float:
        return self._read(name, default, lambda label, value: checks.real(label, value, low, 1e30))

    def flag(self, name: str, default: bool) -> bool:
        return self._read(name, default, checks.flag)

    def choice(self, name: str, options: Collection[str], default: str | None = None) -> str:
        return self._read(name, default, lambda label, value: checks.choice(label, value, options))

    def items(self, name: str) -> list[Any]:
        return list(self._read(name, [], partial(checks.of_type, kind=list, words="a list")))

    def per_layer(self, name: str, options: Sequence[_Value], defaults: list[_Value]) -> list[_Value]:
        """A list with one of the options for each layer, as `defaults` is."""
        given = self.items(name) if name in self else defaults
        wrong = [each for each in given if each not in options]
        if wrong:
            raise self.error(f"{name} can hold {' or '.join(map(str, options))} here, got {wrong[0]!r:.60}")
        if len(given) != len(defaults):
            raise self.error(f"{name} must name {len(defaults)} layers, got {len(given)}")
        return given

    def group(self, name: str) -> "Settings":
        values = self._read(name, {}, partial(checks.of_type, kind=dict, words="a JSON object"))
        return self._groups.setdefault(name, Settings(self._place, values, f"{self._prefix}{name}."))

    def _is_harmless(self, name: str, value: object, applied: Json) -> bool:
        if value is None or value in _NEUTRAL.get(name, ()) or harmless.says_origin(name, value):
            return True
        if not self._prefix and (name in _HARMLESS or name.endswith("_token_id")):
            return True
        if name in self._contradicted:
            return False
        repeated = [applied[other] for other in harmless.synonyms(name) if other in applied]
        return value in repeated if repeated else harmless.switches_off(name, value)

    def _unknown(self, applied_above: Json) -> Json:
        """The settings that nothing has read and that may change a logit, by their whole paths."""
        applied = applied_above | self._applied
        for group in self._groups.values():
            applied |= group._applied
        unknown = {
            self._prefix + name: value
            for name, value in self.unread.items()
            if not self._is_harmless(name, value, applied)
        }
        for group in self._groups.values():
            unknown |= group._unknown(applied_above | self._applied)
        return unknown

    def require_all_read(self) -> None:
        unknown = self._unknown({})
        if unknown:
            named = checks.listed(f"{name} = {value!r:.60}" for name, value in unknown.items())
            advice = how_to_drop(next(iter(unknown)))
            raise self.error(f"the decoder does not apply the setting {named}; {advice}")
