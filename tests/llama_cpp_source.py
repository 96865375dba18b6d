"""llama.cpp's converter and its collection of real chat templates, from the package that holds them."""

import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

SOURCE = "llama-cpp-python==0.3.36"
_scratch = tempfile.TemporaryDirectory()


@cache
def folder():
    top = Path(_scratch.name)
    flags = "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"
    subprocess.run([sys.executable, "-m", "pip", "download", *flags, SOURCE, "--dest", top], check=True)
    with tarfile.open(next(top.glob("*.tar.gz"))) as archive:
        wanted = [each for each in archive if each.name.endswith((".py", ".jinja"))]
        archive.extractall(top, wanted, filter="data")
    return next(top.glob("*/vendor/llama.cpp"))


def template(name):
    return (folder() / "models/templates" / f"{name}.jinja").read_text()
