"""Glowplug as pip installs it, run outside the checkout. pip fetches nothing for these tests."""

import importlib.metadata
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.full

OPTIONAL = ("transformers", "diffusers", "peft", "accelerate", "compressed_tensors", "fastapi")
WITHOUT_OPTIONAL = """
import importlib, pytest, torch, glowplug as gp

model = torch.nn.Sequential(torch.nn.Linear(32, 32, dtype=torch.bfloat16))
x = torch.randn(2, 32, dtype=torch.bfloat16)
dense, expected = model.state_dict(), model(x)
gp.convert(model, "fp8_channel")
gp.warm_up(model, max_tokens=2)
gp.WeightManager(model).reload(dense)
assert isinstance(model[0], gp.Linear)
assert (model(x) - expected).norm() < 0.1 * expected.norm()
for extra in ("hf", "diffusers"):
    with pytest.raises(ImportError, match=rf"glowplug\\[{extra}\\]"):
        importlib.import_module(f"glowplug.{extra}")
"""


def pip(*arguments):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"
    command = [sys.executable, "-m", "pip", *map(str, arguments), *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module", params=["wheel", "git"])
def site(request, tmp_path_factory):
    """A folder that pip has installed to. From git, it has the last commit."""
    pytest.importorskip("hatchling", reason="needs the dev extra")
    pytest.importorskip("pip")
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        pip("wheel", ROOT, "--wheel-dir", folder)
        (source,) = folder.glob("*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is no git checkout")
    pip("install", source, "--target", folder / "site")
    return folder / "site"


def run(site, folder, *arguments):
    """Run Python in `folder`, where Glowplug is the one in `site`. Return what it prints."""
    variables = {"PYTHONPATH": f"{site}{os.pathsep}{folder}", "GLOWPLUG_CACHE_DIR": f"{folder}/c"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readme_s_example_runs(site, tmp_path):
    from tests.docs.pages import code_blocks
    from tests.hf.real import SMOL, smol_folder

    example = code_blocks(ROOT / "README.md", "python")[0].code
    assert SMOL in example
    smol_folder()
    *answer, package = run(site, tmp_path, "-c", f"{example}\nprint(gp.__file__)").splitlines()
    assert package == str(site / "glowplug" / "__init__.py")
    assert "Venus, Earth" in " ".join(answer)


def test_transformers_diffusers_and_peft_are_optional(site, tmp_path):
    (distribution,) = importlib.metadata.distributions(name="glowplug", path=[str(site)])
    required = [line for line in distribution.requires if "extra ==" not in line]
    names = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in required}
    assert "torch" in names
    assert names.isdisjoint(OPTIONAL)

    # Python runs this file as it starts. With None in `sys.modules`, an import fails.
    hiding = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    run(site, tmp_path, "-c", WITHOUT_OPTIONAL)
    command = site / "bin" / "glowplug"
    assert "gemm" in run(site, tmp_path, command, "explain", "llama-3.1-8b", "--json")
