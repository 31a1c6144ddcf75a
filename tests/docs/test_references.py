"""Whatever the manual links to or names exists, and its lists are complete."""

import pkgutil
import re
import runpy
import tomllib

import pytest

from glowplug.jit.toolchain import triton_version
from tests.docs.pages import PAGES, anchors, each_page, inline_code, links
from tests.support import ROOT

# A path from the repository's root. One with a placeholder, such as `<arch>`, does not match.
REPOSITORY_PATH = re.compile(
    r"(\.ci|bench|docs|examples|kernels|scripts|src|tests|warmup)/[\w./-]*"
)
DOTTED_NAME = re.compile(r"(?<![\w./])(?:gp|glowplug)((?:\.[A-Za-z_]\w*)+)")


@each_page()
def test_links_and_anchors_exist(page):
    broken = []
    for link in links(page):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@each_page()
def test_repository_paths_exist(page):
    paths = [code for code in inline_code(page) if REPOSITORY_PATH.fullmatch(code)]
    # `bench/`, `kernels/` and `warmup/` also begin the paths of modules.
    roots = ROOT, ROOT / "src" / "glowplug"
    assert not [path for path in paths if not any((root / path).exists() for root in roots)]


def exists(dotted_name):
    try:
        pkgutil.resolve_name(dotted_name)
    except (AttributeError, ImportError):
        return False
    return True


@each_page()
def test_python_names_exist(page):
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    rests = {rest for code in inline_code(page) for rest in DOTTED_NAME.findall(code)}
    assert not [f"glowplug{rest}" for rest in sorted(rests) if not exists(f"glowplug{rest}")]


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = {ROOT / link for link in links(readme)}
    assert not [page.name for page in others if page not in linked]


def test_contributing_explains_every_marker():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]
    markers = {line.partition(":")[0] for line in settings["markers"]}
    assert not markers - set(inline_code(ROOT / "CONTRIBUTING.md"))


def test_the_api_reference_is_current():
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    script = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
    assert script["PAGE"].read_text() == script["build"](), "run scripts/api_reference.py"


@pytest.mark.full
def test_the_table_of_launch_shapes_is_current(monkeypatch):
    if triton_version() != (3, 8):
        pytest.skip("the table is for Triton 3.8, and registers differ between releases")
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = runpy.run_path(str(ROOT / "scripts" / "launch_shapes.py"))
    table = "\n".join(script["table"]())
    assert table in (ROOT / "docs" / "kernels.md").read_text(), "run scripts/launch_shapes.py"


def test_the_table_of_folds_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "fold_costs.py"))
    table = "\n".join(script["table"](keys=4096))
    assert table in (ROOT / "docs" / "kernels.md").read_text(), "run scripts/fold_costs.py"
