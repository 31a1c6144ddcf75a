"""Back ends that installed packages offer through entry points."""

import importlib
import sys
import threading

import pytest

import glowplug as gp
from glowplug import selection
from glowplug.backends import backend_names, registry
from tests.extend.backends import Dense
from tests.support import python

DENSE = gp.GemmSpec(40, 72)
FP8 = gp.GemmSpec(128, 128, format="fp8_block")
HEADER = "import glowplug as gp\nfrom tests.extend.backends import Dense\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that installs a package, as pip would, with entry points and modules."""

    def install(entry_points, **modules):
        record = tmp_path / "plugins-1.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1.0\n")
        lines = [f"{name} = {value}" for name, value in entry_points.items()]
        (record / "entry_points.txt").write_text("\n".join(["[glowplug.backends]", *lines]))
        for name, source in modules.items():
            (tmp_path / f"{name}.py").write_text(HEADER + source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(registry, "_plugins_loaded", False)

    # As in a new process, nothing has been selected yet.
    monkeypatch.setattr(selection, "_selections", {})
    yield install
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_a_plugin_is_imported_at_first_use(install, tmp_path):
    install({"mine": "my_plugin:Dense"}, my_plugin="")
    program = (
        f"import sys; sys.path.append({str(tmp_path)!r}); import glowplug as gp;"
        "print('my_plugin' in sys.modules, gp.select(gp.GemmSpec(8, 8)).backend)"
    )
    assert python("-c", program).stdout.split() == ["False", "mine"]


def test_a_broken_plugin_is_a_refusal_with_its_reason(install):
    entry_points = {
        "missing": "no_such_module:backend",
        "exits": "exits:backend",
        "wrong": "os:sep",
        "lost": "lost:Lost",
        "triton": "no_such_module:backend",
    }
    lost = "class Lost(Dense): before = 'nowhere'"
    install(entry_points, exits="raise SystemExit('no licence')", lost=lost)
    chosen = gp.select(FP8)
    assert chosen.backend == "torch"
    assert "No module named 'no_such_module'" in chosen.rejected["missing"]
    assert "SystemExit: no licence" in chosen.rejected["exits"]
    assert "must be an instance of" in chosen.rejected["wrong"]
    assert "cannot put lost before 'nowhere'" in chosen.rejected["lost"]
    assert "Triton needs an NVIDIA GPU" in chosen.rejected["triton"]


def test_a_plugin_may_go_before_any_other(install):
    install({"a": "two:First", "z": "two:Dense"}, two="class First(Dense): before = 'z'")
    assert backend_names() == ("b12x", "triton", "a", "z", "torch")


@pytest.mark.parametrize("loaded_first", [False, True])
def test_register_backend_wins_over_a_plugin(install, loaded_first):
    install({"mine": "no_such_module:backend"})
    if loaded_first:
        assert gp.select(DENSE).backend == "torch"
    gp.register_backend("mine", Dense())
    assert gp.select(DENSE).backend == "mine"


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        "gp.select(gp.GemmSpec(40, 72))\nbackend = Dense()",
        "backend = Dense()\ngp.register_backend('mine', backend)",
    ],
    ids=["selects", "registers"],
)
def test_a_plugin_may_use_glowplug_as_it_is_imported(install, source, imported_first):
    install({"mine": "eager:backend"}, eager=source)
    if imported_first:
        importlib.import_module("eager")
    assert gp.select(DENSE).backend == "mine"


def test_importing_a_plugin_while_another_thread_selects(install, monkeypatch):
    importing, selecting = threading.Event(), threading.Event()
    monkeypatch.setattr(Dense, "events", (importing, selecting), raising=False)
    source = (
        "Dense.events[0].set()\nDense.events[1].wait(30)\n"
        "backend = Dense()\ngp.register_backend('mine', backend)"
    )
    install(
        {"a": "signals:Dense", "mine": "slow:backend"}, slow=source, signals="Dense.events[1].set()"
    )
    importer = threading.Thread(target=importlib.import_module, args=["slow"], daemon=True)
    selector = threading.Thread(target=gp.select, args=[FP8], daemon=True)
    importer.start()
    assert importing.wait(30)
    selector.start()
    for thread in importer, selector:
        thread.join(30)
        assert not thread.is_alive()
    assert "mine" in backend_names()
