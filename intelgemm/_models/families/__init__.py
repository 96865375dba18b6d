"""A file for each family of models. Each lists its `FAMILIES`, and the registry finds them by itself.

The defaults are transformers', for settings that a checkpoint leaves out.
"""
