"""The manual's Python runs, its commands parse, and its TOML files load."""

import logging
import shlex
from contextlib import suppress

import huggingface_hub.constants
import pytest
import typer.main

from glowplug.cli import app
from tests.docs import pages
from tests.docs.pages import PAGES, code_blocks, each_page
from tests.docs.snippets import run_page
from tests.docs.stand_ins import write_stand_ins
from tests.support import ROOT, python


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working directory, with no access to the hub. Logging is put back afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    logger = logging.getLogger("glowplug")
    level = logger.level
    yield tmp_path
    logger.setLevel(level)


def run(page, folder):
    blocks = code_blocks(page, "python")
    write_stand_ins("\n".join(block.code for block in blocks), folder)
    if any(block.needs == pages.NEEDS_NEW_PROCESS for block in blocks):
        python("-m", "tests.docs.snippets", page)
    else:
        run_page(page)


@each_page([page for page in PAGES if code_blocks(page, "python")])
def test_the_python_blocks_run(page, folder):
    run(page, folder)


@pytest.mark.gpu
@each_page([page for page in PAGES if any(b.needs == pages.NEEDS_GPU for b in code_blocks(page))])
def test_the_blocks_that_need_a_gpu_run(page, folder):
    """The same run as above. The marker makes it part of `make gpu-check`."""
    run(page, folder)


@each_page()
def test_no_block_escapes_the_tests_by_a_misspelling(page):
    for block in code_blocks(page):
        assert block.language in ("python", "sh", "toml", "json", "text", ""), f"line {block.line}"
        assert block.needs in (None, pages.NEEDS_GPU, pages.NEEDS_RANKS, pages.NEEDS_NEW_PROCESS)


def glowplug_commands(page):
    """Return the arguments of each line of a shell block that runs `glowplug`."""
    commands = []
    for block in code_blocks(page, "sh"):
        for line in block.code.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            while words and "=" in words[0]:  # an environment variable
                del words[0]
            if words[:1] == ["glowplug"]:
                commands.append(words[1:])
    return commands


def parse(arguments):
    """Parse a command line as `glowplug` does, and run nothing. Raises if it is not valid."""
    command, remaining = typer.main.get_command(app), list(arguments)
    while remaining and remaining[0] in getattr(command, "commands", ()):
        command = command.commands[remaining.pop(0)]
    if hasattr(command, "commands"):
        assert all(word.startswith("-") for word in remaining), f"no command {remaining[0]}"
    with suppress(typer.Exit):  # how --help and --version end
        command.make_context("glowplug", remaining)


@each_page([page for page in PAGES if glowplug_commands(page)])
def test_the_commands_parse(page):
    for arguments in glowplug_commands(page):
        parse(arguments)


@pytest.mark.parametrize(
    ("line", "message"),
    [("warmup --no-such-flag", "No such option"), ("cache shrink", "no command shrink")],
)
def test_a_wrong_command_does_not_parse(line, message):
    with pytest.raises(Exception, match=message):
        parse(line.split())


@pytest.mark.parametrize(
    ("page", "command"),
    [
        ("models.md", "explain example.toml"),
        ("kernels.md", "explain qwen3-32b-fp8 --target sm121 --tables example.toml"),
    ],
)
def test_the_example_of_a_file_format_loads(page, command, folder, glowplug):
    [block] = code_blocks(ROOT / "docs" / page, "toml")
    (folder / "example.toml").write_text(block.code)
    status, _, messages = glowplug(*command.split())
    assert status == 0, messages
