"""The names of a checkpoint's modules, as an architecture spells them."""

from collections.abc import Container, Mapping


class Module:
    """A name in a checkpoint, which is extended as in torch: `layer.mlp.experts[3].up_proj`."""

    def __init__(self, name: str, stored: Container[str], renamed: Mapping[str, str]) -> None:
        """`stored` has the names of the checkpoint's tensors, and `renamed` its names for some modules."""
        self._name = name
        self._stored = stored
        self._renamed = renamed

    def __str__(self) -> str:
        return self._name

    def __getitem__(self, child: str | int) -> "Module":
        name = f"{self._name}.{child}".removeprefix(".")
        return Module(self._renamed.get(name, name), self._stored, self._renamed)

    def __getattr__(self, child: str) -> "Module":
        if child.startswith("_"):
            raise AttributeError(child)
        return self[child]

    def __contains__(self, tensor: str) -> bool:
        """Whether the checkpoint has this tensor. It is for models whose files differ in their names."""
        return str(self[tensor]) in self._stored
