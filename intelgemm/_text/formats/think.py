"""Reasoning in think tags, as DeepSeek, Qwen, GLM, Kimi, MiniMax, OLMo and SmolLM3 write it."""

from intelgemm._text.formats.reasoning import ReasoningFormat

THINK = ReasoningFormat(signs=("<think>", "</think>"), opening="<think>", closing="</think>", padding="\n")
