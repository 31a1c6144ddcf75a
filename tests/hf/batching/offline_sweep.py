"""Run `generate_batch` on the real binaries of a GPU that is not there, and count late compiles.

`python -m tests.hf.batching.offline_sweep TARGET [--no-warmup]`. It needs a new process, in which
no binary has been loaded.
"""

import json
import sys
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.hf.batching import internals, methods
from glowplug.hf.pages import LayerPages
from tests.hf.batching.support import config, generation, pad_as_for_cuda_graphs, tokens_of
from tests.hf.support import tiny

MAX_TOKENS = 80
TENSORS = "slots", "seq_lens", "cu_seqlens_q", "page_table"


def on_meta(step):
    pages = {layer: LayerPages() for layer in step.pages}
    for layer, each in pages.items():
        each.k, each.v = step.pages[layer].k.to("meta"), step.pages[layer].v.to("meta")
    return replace(step, pages=pages, **{name: getattr(step, name).to("meta") for name in TENSORS})


def keep_the_scheduler_on_the_cpu(model, patch, shapes):
    """transformers reads values, and the meta device has none. So it gets random logits."""
    patch.setattr(internals.BatchedModel, "device", torch.device("cpu"), raising=False)

    def before(_, args, kwargs):
        step = kwargs["glowplug_step"] = on_meta(kwargs["glowplug_step"])
        shapes.add((len(step.slots), len(step.seq_lens), step.max_query_len))
        return args, {k: v.to("meta") if torch.is_tensor(v) else v for k, v in kwargs.items()}

    model.register_forward_pre_hook(before, with_kwargs=True)
    model.register_forward_hook(
        lambda _, __, output: type(output)(logits=torch.randn(output.logits.shape))
    )


def sweep(model, patch, *, warm):
    options = {"max_batch_tokens": MAX_TOKENS, "max_blocks_per_request": None, "num_blocks": 256}
    options |= {"block_size": 64, "max_requests_per_batch": 24}
    if not warm:
        patch.setattr(methods, "warm_up", lambda *_, **__: None)
    # The only warmup is the one that comes with the manager.
    model.init_continuous_batching(generation(), config(**options))

    workloads = [[length] for length in (*range(1, 19), 31, 32, 33, 64, 65, 79, 300)]
    workloads += [[1] * count for count in (2, 3, 9, 17, 24)]
    workloads.append(torch.randint(1, 100, (30,)).tolist())
    with gp.freeze(on_miss="warn") as frozen:
        for is_padded in False, True:
            padding = pad_as_for_cuda_graphs(patch) if is_padded else {}
            for lengths in workloads:
                prompts = [torch.randint(2, 96, (length,)).tolist() for length in lengths]
                batching = config(**padding | options)
                tokens_of(model.generate_batch(prompts, generation(), batching, warmup=False))
    return frozen.misses


def main(target, *flags):
    torch.manual_seed(0)
    model = gp.hf.convert(tiny("qwen3_moe", head_dim=32).bfloat16(), quantize="fp8_channel")
    shapes = set()
    with pytest.MonkeyPatch.context() as patch, gp.offline(target):
        # transformers collects garbage whenever a manager stops, which would take most of the time.
        patch.setattr("gc.collect", lambda: 0)
        model.to("meta")
        keep_the_scheduler_on_the_cpu(model, patch, shapes)
        misses = sweep(model, patch, warm="--no-warmup" not in flags)
        unfused = [each for each in model.model.glowplug_fused.why_unfused() if each]
    print(json.dumps({"late": len(misses), "shapes": len(shapes), "unfused": unfused}))


if __name__ == "__main__":
    main(*sys.argv[1:])
