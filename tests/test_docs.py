"""The guides' examples, run as written on toy files under the names that they use."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main

from advprob_jax.cli import app
from tests import toy

ROOT = Path(__file__).parents[1]


@pytest.fixture
def workplace(checkpoint, train, val, tmp_path, monkeypatch):
    shutil.copy(checkpoint, tmp_path / "model.pth")
    for name, pictures in {"train": train, "val": val, "test": toy.pictures(60, 3)}.items():
        toy.write_folder(tmp_path / "photos" / name, *pictures)
    for name in ("new", "other"):
        toy.write_folder(tmp_path / "photos" / name, toy.static(6, seed=len(name), side=50))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("guide", "service", "methods", "scale"))]
)
def test_the_examples_run(page, workplace, advprob, fitted):
    fitted("one-pass").save("detector")
    names, count = {}, 0
    for kind, block in re.findall(
        r"```(python|sh)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S
    ):
        if kind == "python":
            exec(block, names)
            count += 1
        for line in re.findall(r"^advprob (.*)", block.replace("\\\n", ""), re.M):
            advprob(*shlex.split(line))
            count += 1
    assert count >= 2


def test_the_reference_has_every_command_and_option():
    page = (ROOT / "docs/commands.md").read_text("utf-8")
    for name, command in typer.main.get_command(app).commands.items():
        options = [text for each in command.params for text in each.opts if text.startswith("--")]
        assert [word for word in [f"advprob {name}", *options] if word not in page] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)
