"""`glowplug quantize` writes what loading and saving would, and holds only a block at a time."""

import errno
import json
import resource
import signal
import subprocess
import sys

import pytest
import torch

import glowplug as gp
from glowplug import cli
from glowplug.checkpoints import shard_writer
from tests.hf.support import FAMILIES, tiny
from tests.hf.test_saving import MAKERS, cases, contents, load

exporting = pytest.importorskip("glowplug.hf.exporting")


@pytest.fixture
def dense(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


def quantize(*arguments):
    return cli.run(["quantize", *map(str, arguments)])


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


ALL_MAKERS = {family: lambda family=family: tiny(family) for family in FAMILIES}
ALL_MAKERS |= {family: make for family, (make, _) in MAKERS.items()}


@pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")
@pytest.mark.parametrize("family", cases(ALL_MAKERS, quick=["mixtral"]))
def test_the_files_are_those_of_load_and_save(family, tmp_path):
    ALL_MAKERS[family]().save_pretrained(tmp_path / "dense", max_shard_size="100KB")
    flags = ["--quantize", "nvfp4", "--max-shard-size", "20KB"]
    assert quantize(tmp_path / "dense", tmp_path / "out", *flags) == 0
    model = gp.hf.load(tmp_path / "dense", quantize="nvfp4", device="cpu")
    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    assert contents(tmp_path / "out") == contents(tmp_path / "saved")


def test_the_flags_are_those_of_load(dense, tmp_path, capsys):
    flags = "--quantize mxfp4 --quantize-head fp8_channel --method search --dtype auto --json"
    flags += " --ignore *.down_proj --ignore *.0.self_attn.q_proj --activations a16"
    capsys.readouterr()
    assert quantize(dense, tmp_path / "out", *flags.split()) == 0
    printed = capsys.readouterr()
    assert "[0/4] blocks" in printed.err
    assert "[4/4] blocks" in printed.err
    assert json.loads(printed.out)["files"] == names_in(tmp_path / "out")

    options = {"quantize": "mxfp4", "quantize_head": "fp8_channel", "method": "search"}
    options |= {"ignore": ["*.down_proj", "*.0.self_attn.q_proj"], "activations": "a16"}
    load(dense, **options).save_pretrained(tmp_path / "saved")
    assert contents(tmp_path / "out") == contents(tmp_path / "saved")


def test_only_one_block_is_in_memory_at_a_time(dense, tmp_path, monkeypatch):
    write_block = exporting.Exporter.write_block
    held = []

    def watch(exporter, block):
        model = exporter._model
        paths = {
            name.split(".self_attn")[0].split(".mlp")[0]
            for name, tensor in [*model.named_parameters(), *model.named_buffers()]
            if tensor.ndim == 2 and not tensor.is_meta and tensor.untyped_storage().nbytes() > 8
        }
        held.append(paths)
        write_block(exporter, block)

    monkeypatch.setattr(exporting.Exporter, "write_block", watch)
    assert quantize(dense, tmp_path / "out", "--quantize", "mxfp4") == 0
    assert held == [{"model.embed_tokens.weight"}, {"model.layers.0"}, {"model.layers.1"}, set()]


def test_the_tokenizer_and_its_like_are_copied_but_no_code_or_old_weights(dense, tmp_path):
    copied = ["tokenizer.json", "Tokenizer_Config.json", "tokenizer.model", "merges.txt"]
    copied += ["chat_template.jinja", "additional_chat_templates/tools.jinja", "LICENSE"]
    copied += ["preprocessor_config.json", "video_preprocessor_config.json"]
    (dense / "additional_chat_templates").mkdir()
    for name in [*copied, "tokenization_mine.py", "vocab.py", "pytorch_model.bin", "README.md"]:
        # The hub's cache holds links.
        (tmp_path / "blob").write_text(name)
        (dense / name).symlink_to((tmp_path / "blob").rename(tmp_path / f"blob-{hash(name)}"))
    out = tmp_path / "out"
    out.mkdir()
    assert quantize(dense, out, "--quantize", "mxfp4") == 0

    found = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert found == {*copied, "config.json", "generation_config.json", "model.safetensors"}
    for name in [*copied, "generation_config.json"]:
        assert (out / name).read_bytes() == (dense / name).read_bytes()
        assert not (out / name).is_symlink()


def test_bad_input_is_refused_and_nothing_is_written(dense, tmp_path, capsys):
    (tmp_path / "link").symlink_to(dense)
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "notes.txt").write_text("mine")
    before = contents(dense)
    new = tmp_path / "new" / "model"
    for arguments, message in [
        ([dense, new], "give a format with --quantize"),
        ([dense, new, "--quantize", "int3"], "int3"),
        ([dense, new, "--quantize", "mxfp4", "--method", "best"], "best"),
        ([dense, new, "--quantize", "mxfp4", "--max-shard-size", "0"], "--max-shard-size must"),
        ([dense, new, "--quantize", "mxfp4", "--device", "meta"], "no values"),
        ([tmp_path / "missing", new, "--quantize", "mxfp4"], "is no model folder"),
        ([dense, new, "--quantize", "mxfp4", "--ignore", "*"], "no layer of"),
        ([dense, "", "--quantize", "mxfp4"], "OUT is empty"),
        ([dense, dense, "--quantize", "mxfp4"], "within the model's own folder"),
        ([dense, tmp_path / "link" / "sub", "--quantize", "mxfp4"], "within the model's own"),
        ([dense, tmp_path / "used", "--quantize", "mxfp4"], "it is not empty"),
        ([dense, tmp_path / "used" / "notes.txt", "--quantize", "mxfp4"], "it is not a folder"),
    ]:
        assert quantize(*arguments) == 2
        assert message in capsys.readouterr().err
    assert names_in(tmp_path) == ["dense", "link", "used"]
    assert contents(dense) == before
    assert contents(tmp_path / "used") == {"notes.txt": b"mine"}


@pytest.mark.full
def test_a_checkpoint_that_is_quantized_already_is_refused(dense, tmp_path, capsys):
    assert quantize(dense, tmp_path / "once", "--quantize", "mxfp8") == 0
    assert quantize(tmp_path / "once", tmp_path / "twice", "--quantize", "nvfp4") == 2
    assert "already" in capsys.readouterr().err
    assert names_in(tmp_path) == ["dense", "once"]


@pytest.mark.full
def test_a_write_that_the_system_refuses_leaves_nothing(dense, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        status = quantize(dense, tmp_path / "out", "--quantize", "mxfp4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "cannot write the weights" in capsys.readouterr().err
    assert names_in(tmp_path) == ["dense"]


def test_a_nan_in_the_last_layer_is_found_before_any_work(tmp_path, capsys):
    model = tiny("llama")
    model.model.layers[1].mlp.down_proj.weight[0, 0] = torch.nan
    model.save_pretrained(tmp_path / "dense")
    assert quantize(tmp_path / "dense", tmp_path / "out", "--quantize", "mxfp4") == 2
    printed = capsys.readouterr().err
    assert "layers.1.mlp.down_proj" in printed
    assert "blocks written" not in printed
    assert names_in(tmp_path) == ["dense"]


@pytest.mark.parametrize(
    ("failure", "status"),
    [(OSError(errno.ENOSPC, "No space left on device"), 1), (KeyboardInterrupt(), 130)],
)
def test_a_failure_midway_leaves_nothing(failure, status, dense, tmp_path, monkeypatch, capsys):
    save_file = shard_writer.save_file

    def fail_at_third_shard(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if path.name.startswith("shard-2"):
            raise failure

    monkeypatch.setattr(shard_writer, "save_file", fail_at_third_shard)
    flags = ["--quantize", "mxfp4", "--max-shard-size", "4KB"]
    assert quantize(dense, tmp_path / "out", *flags) == status
    assert "reload" not in capsys.readouterr().err
    assert names_in(tmp_path) == ["dense"]


# Runs the command, which sends itself a signal once it has written three shards.
SIGNALLED = """
import os, sys
from glowplug import cli
from glowplug.checkpoints import shard_writer
number, save_file = int(sys.argv.pop(1)), shard_writer.save_file
def save_and_signal(tensors, path, metadata):
    save_file(tensors, path, metadata)
    if path.name.startswith("shard-2"):
        os.kill(os.getpid(), number)
shard_writer.save_file = save_and_signal
cli.main()
"""


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_leaves_nothing_that_looks_whole(number, dense, tmp_path):
    arguments = [str(dense), str(tmp_path / "out"), "--quantize=mxfp4", "--max-shard-size=4KB"]
    command = [sys.executable, "-c", SIGNALLED, str(int(number)), "quantize", *arguments]
    assert subprocess.run(command, capture_output=True, check=False).returncode == -number

    left = [path for path in tmp_path.iterdir() if path != dense]
    assert len(left) == (1 if number == signal.SIGKILL else 0)
    for draft in left:
        assert draft.name.startswith(".")
        assert all(path.suffix == ".partial" for path in (draft, *draft.iterdir()))
    assert quantize(*arguments) == 0
