"""Each folder of the core uses only those before it, and no Python package reads another's private names.

import-linter checks the order of the Python packages.
"""

import ast
import re
from collections import defaultdict

from core_build import CPP, LAYERS
from helpers import ROOT

PACKAGE = ROOT / "intelgemm"


def test_includes_point_one_way():
    assert sorted(LAYERS) == sorted(path.name for path in CPP.iterdir() if path.is_dir())
    backwards = [
        (str(path), included)
        for index, folder in enumerate(LAYERS)
        for path in (CPP / folder).rglob("*.*")
        for included in re.findall(r'#include "(.*)"', path.read_text())
        if included.split("/")[0] not in LAYERS[: index + 1]
    ]
    assert backwards == []


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def names_read(tree):
    """Imported names, and the attributes of other objects than `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            yield node.attr


def test_no_package_reads_anothers_private_names():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    owners = defaultdict(set)
    for path, tree in trees.items():
        for name in filter(is_private, names_defined(tree)):
            owners[name].add(part_of(path))
    foreign = [
        (str(path.relative_to(PACKAGE)), name)
        for path, tree in trees.items()
        for name in names_read(tree)
        if name in owners and part_of(path) not in owners[name]
    ]
    assert foreign == []
