"""Whole models: from a checkpoint to a network that decodes a token in one dispatch."""
