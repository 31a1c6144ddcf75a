"""The commands take an op that they were not written for, or say why they skip it."""

import json

import pytest

from glowplug.selection import Selection
from tests.ops.test_new_op import square  # noqa: F401
from tests.support import VLLM, needs_vllm

PROFILE = 'version = 1\n[[blocks]]\nlayers = [{ op = "square", width = 32 }]\n'


@pytest.fixture
def profile(tmp_path):
    (tmp_path / "profile.toml").write_text(PROFILE)
    return tmp_path / "profile.toml"


def test_explain_shows_it_even_with_no_routes(glowplug, profile, monkeypatch):
    monkeypatch.setattr(Selection, "routes", ())
    command = "explain", profile, "--target", "h100", "--backend", "torch"
    (layer,) = json.loads(glowplug(*command, "--json")[1])["layers"]
    assert (layer["op"], layer["backend"], layer["routes"]) == ("square", "torch", [])
    status, out, _ = glowplug(*command)
    assert status == 0
    assert "square width=32" in out


@pytest.mark.parametrize("peer", [(), pytest.param(("--vllm", VLLM), marks=needs_vllm)], ids=bool)
def test_inspect_finds_no_binaries(glowplug, profile, peer):
    command = "inspect", profile, "--target", "h100", "--backend", "torch", "--json"
    status, out, _ = glowplug(*command, *peer)
    report = json.loads(out)
    assert (status, report["binaries"], report["vllm"]) == (0, [], [])


def test_tune_says_why_it_skips_it(glowplug, profile):
    status, _, err = glowplug("tune", profile, "--dry-run", "--target", "h100")
    assert status == 2
    assert "Skipping the square layers: the tuner has no search space" in err
    assert "nothing to tune" in err
