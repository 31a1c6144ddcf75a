"""The examples run without a GPU, on the public modules alone."""

import ast
import runpy

import pytest

from tests.support import ROOT, python

EXAMPLES = ROOT / "examples"


def test_the_custom_back_end(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    runpy.run_path(str(EXAMPLES / "custom_backend.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert "fp8_channel runs on row-scaled" in out
    assert "nvfp4 runs on torch, since row-scaled needs fp8_channel" in out


@pytest.mark.full
def test_the_custom_kernel_loads_from_a_bundle_in_another_process():
    out = python(EXAMPLES / "custom_kernel.py").stdout
    assert "build: 2 compiled, 0 cached" in out
    assert "serve: 0 compiled, 2 cached" in out
    assert "check: both variants match" in out


@pytest.mark.parametrize("name", ["custom_backend.py", "custom_kernel.py"])
def test_an_example_imports_only_the_modules_for_extending(name):
    modules = set()
    for node in ast.walk(ast.parse((EXAMPLES / name).read_text())):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    ours = {module for module in modules if module.startswith("glowplug")}
    assert "glowplug.extend" in ours
    assert ours <= {"glowplug", "glowplug.extend", "glowplug.testing"}
