"""The manual's examples run, its commands parse, and its links lead somewhere.

A page's Python blocks run in order, in one namespace and an empty folder. One that cannot run in a test, such as one
that needs several GPUs, follows a line `<!-- not run: why -->`. Its calls of moec are still held to their signatures.
"""

import ast
import functools
import inspect
import re
import shlex

import pytest
import torch
import typer

import moec
from moec.cli import app
from moec.runtime import loaded
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """Each block's code, and whether it is marked as not run."""
    pattern = rf"(<!-- not run: .+ -->\n+)?```{language}\n((?s:.*?))```"
    return [(code, bool(mark)) for mark, code in re.findall(pattern, page.read_text())]


def each_page(having=None):
    pages = [page for page in PAGES if having is None or blocks(page, having)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page("python")
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loaded, "_loaded", {})
    names = {"moec": moec, "torch": torch}
    for code, marked in blocks(page, "python"):
        if marked:
            check_calls(code)
        else:
            exec(compile(code, page.name, "exec"), names)
    if "y" in names:
        assert names["y"].isfinite().all() and names["y"].any()


def check_calls(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and re.fullmatch(r"moec(\.\w+)+", name := ast.unparse(node.func)):
            function = functools.reduce(getattr, name.split(".")[1:], moec)
            inspect.signature(function).bind_partial(*node.args, **{key.arg: key for key in node.keywords if key.arg})


def test_an_example_that_is_not_run_is_still_checked():
    with pytest.raises(TypeError, match="tragit"):
        check_calls("moec.compile(spec, tragit='h100')")


@each_page()
def test_commands_take_their_options(page):
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(rf"\bmoec ({'|'.join(commands)}) ([^`\n#&|]*)", page.read_text()):
        known = {option for param in commands[name].params for option in param.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= known, f"moec {name} {rest}"
    for code, _ in blocks(page, "sh"):
        for name, rest in re.findall(rf"\bmoec ({'|'.join(commands)}) ([^\n#&|]*)", code):
            commands[name].make_context(name, shlex.split(rest))


@each_page("toml")
def test_spec_files_load(page, tmp_path):
    for code, marked in blocks(page, "toml"):
        if not marked:
            (tmp_path / "layer.toml").write_text(code)
            assert moec.LayerSpec.load(tmp_path / "layer.toml").hidden


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+\]\(docs/(.+\.md)\) \|", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


@each_page()
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
