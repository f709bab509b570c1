"""The manual: its examples run, its links lead somewhere, and it leaves nothing public out."""

import doctest
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tdfs
from tdfs import plugins
from tdfs.cli import app, demo_shards
from tests.support import published
from tests.support.tools import TOP, python, run

PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]
PLUGIN_GUIDE = TOP / "docs" / "plugins.md"
MANUAL = "\n".join(page.read_text() for page in PAGES)


def examples(page):
    return re.findall(
        r"^```(python|pycon|sh|shell-session)\n(.*?)^```", page.read_text(), re.M | re.S
    )


def shell(script):
    command = ["bash", "-e", "-c", script]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def check_transcript(transcript):
    """`...` stands for any text within a line."""
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", transcript, re.M):
        printed = re.sub(r" +$", "", shell(command), flags=re.M)
        assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed), printed


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    demo_shards.write_shards(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p != PLUGIN_GUIDE], ids=lambda page: page.name
)
def test_the_examples_run(page, demo, tmp_path, monkeypatch, request):
    shutil.copytree(demo, tmp_path / "shards")
    if page.name in ("images.md", "speech.md"):
        published.write_all(tmp_path)
    if page.name == "robots.md":
        published.write_robots(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {"__name__": "example"}
    for language, code in examples(page):
        if re.search(r"tdfs[. ]mount", code):
            request.getfixturevalue("mountpoint")
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "pycon":
            session = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            assert not doctest.DocTestRunner().run(session).failed
        else:
            (shell if language == "sh" else check_transcript)(code)


@pytest.mark.slow
def test_the_package_in_the_plug_in_guide_passes_its_tests(tmp_path, monkeypatch):
    blocks = re.findall(
        r"^```\w+\n(# ([\w.]+)(.*?)\n.*?)^```", PLUGIN_GUIDE.read_text(), re.M | re.S
    )
    for code, name, _ in [block for block in blocks if not block[2]]:
        (tmp_path / name).write_text(code)
    install = "-m pip install --no-index --no-deps --no-build-isolation --target site ."
    run(sys.executable, *install.split(), cwd=tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    run(sys.executable, "-m", "pytest", "test_notes.py", cwd=tmp_path)
    ((code, name, _),) = [block for block in blocks if block[2]]
    with (tmp_path / name).open("a") as module:  # which pytest finds before the installed one
        module.write(code)
    run(sys.executable, "-m", "pytest", "test_notes.py", "-k", "batches", cwd=tmp_path)


def test_every_name_for_plug_ins_is_in_their_guide():
    assert set(plugins.__all__) - set(re.findall(r"\w+", PLUGIN_GUIDE.read_text())) == set()
    python("import sys, tdfs.plugins; assert 'torch' not in sys.modules")


def test_every_command_and_option_is_documented():
    commands = app.commands
    words = [f"tdfs {name}" for name in commands]
    for command in commands.values():
        words += [flag for option in command.params for flag in option.opts if flag[0] == "-"]
    assert [word for word in words if not re.search(rf"{word}\b", MANUAL)] == []


def test_every_public_name_is_documented():
    names = set(tdfs.__all__)
    for value in (getattr(tdfs, name) for name in tdfs.__all__):
        is_received = value in (tdfs.DatasetView, tdfs.Episodes, tdfs.Mount, tdfs.ResumableLoader)
        if not is_received and not (inspect.isclass(value) and issubclass(value, Exception)):
            names |= set(inspect.signature(value).parameters)
        for kind in getattr(value, "__mro__", ()):
            if kind.__module__.startswith(("tdfs", "indexer")):
                names |= {name for name in vars(kind) if name[0] != "_"}
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.S))
    assert sorted(names - set(re.findall(r"\w+", code))) == []


def test_every_environment_variable_is_documented():
    sources = [file for top in ("tdfs", "indexer") for file in (TOP / top).rglob("*.py")]
    names = {name for file in sources for name in re.findall(r"TDFS_[A-Z_]+", file.read_text())}
    assert {name for name in names if name not in MANUAL} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
