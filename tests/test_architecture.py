import ast
import re
from pathlib import Path

import advprob_jax as ap
from tests import toy

ROOT = Path(__file__).parents[1]
LAYERS = ["errors", "runtime", "data", "classifiers", "probes", "detectors", "evaluation", "cli"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_each_folder_imports_only_those_before_it():
    for rank, layer in enumerate(LAYERS):
        for path in (ROOT / "src/advprob_jax" / layer).glob("*.py"):
            used = {name.split(".")[1] for name in imports(path) if name.startswith("advprob_jax.")}
            assert used <= set(LAYERS[: rank + 1]), path


def test_the_docs_list_the_folders_in_that_order():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert re.findall(r"^\| `advprob_jax/(\w+)`", page, re.MULTILINE) == LAYERS[1:]


def test_nothing_imports_torch_and_conversion_stands_alone():
    for path in (ROOT / "src").rglob("*.py"):
        banned = ("torch", "advprob_jax") if "weights_conversion" in path.parts else "torch"
        assert not [name for name in imports(path) if name.startswith(banned)], path


def test_the_command_starts_without_the_heavy_libraries():
    code = "import sys, advprob_jax.cli; print(*{'jax', 'numpy', 'sklearn'} & set(sys.modules))"
    assert toy.succeed(toy.python("-c", code)).strip() == ""


def test_every_public_name_is_documented():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in ap.__all__ if not (getattr(ap, name).__doc__ and name in page)] == []
