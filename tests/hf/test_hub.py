"""Models by their hub ids, from a cache that the tests fill. Nothing here uses the network."""

import shutil

import pytest
import torch

import glowplug as gp
from tests.hf.support import tiny, transformers
from tests.hf.test_from_pretrained import from_pretrained
from tests.hf.test_models import EXACT, assert_alike, edit, layers_of
from tests.support import SHARED, needs_shared

REPO = "someone/model"


def publish(cache, branch, commit):
    """Return the folder in which the hub's cache keeps one revision of `REPO`."""
    root = cache / "models--someone--model"
    (root / "refs").mkdir(parents=True, exist_ok=True)
    (root / "refs" / branch).write_text(commit)
    return root / "snapshots" / commit


@pytest.mark.full
def test_the_hubs_arguments_choose_the_files(tmp_path):
    first, second = tiny("llama"), tiny("llama")
    second.generation_config.max_new_tokens = 3
    first.save_pretrained(publish(tmp_path, "main", "a" * 40))
    second.save_pretrained(publish(tmp_path, "v2", "b" * 40) / "x" / "y", max_shard_size="100KB")
    hub = {"cache_dir": tmp_path, "local_files_only": True}

    assert_alike(gp.hf.load(REPO, **hub, **EXACT), first)
    for model in (
        gp.hf.load(REPO, revision="v2", subfolder="x/y", **hub, **EXACT),
        from_pretrained(REPO, revision="v2", subfolder="x/y", **hub),
    ):
        assert (model.name_or_path, model.generation_config.max_new_tokens) == (REPO, 3)
        assert_alike(model, second)
    with pytest.raises(ValueError, match="the hub gave no config"):
        gp.hf.load(REPO, revision="v3", **hub)
    with pytest.raises(ValueError, match="subfolder must be within"):
        gp.hf.load(REPO, subfolder="../x", **hub)


@needs_shared
@pytest.mark.full
def test_modelopts_own_config_file_is_fetched(tmp_path, monkeypatch):
    folder = publish(tmp_path, "main", "a" * 40)
    shutil.copytree(SHARED / "checkpoints" / "modelopt_fp8_kv_llama", folder)
    edit(folder, quantization_config=None)
    (folder / "config.json").write_text((folder / "config.json").read_text("utf-8-sig"))
    side_file = (folder / "hf_quant_config.json").rename(tmp_path / "remote.json")
    fetch = transformers.utils.hub.hf_hub_download

    def fetch_side_file(repo, name, **options):
        if name == "hf_quant_config.json":
            assert options["token"] == "made-up"
            shutil.copy(side_file, folder / name)
        return fetch(repo, name, **options)

    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", fetch_side_file)
    model = from_pretrained(REPO, cache_dir=tmp_path, local_files_only=True, token="made-up")
    caches = {layer.spec.kv_dtype for layer in layers_of(model) if hasattr(layer.spec, "kv_dtype")}
    assert caches == {torch.float8_e4m3fn}
