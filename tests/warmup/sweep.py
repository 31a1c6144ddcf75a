"""Call Qwen3-30B-A3B's layers at every token count, and print what Triton compiled meanwhile.

    python -m tests.warmup.sweep TARGET FORMAT MAX_TOKENS [cold]

It is a program so that it starts with nothing in memory.
"""

import json
import sys

import torch

import glowplug as gp
from tests.support import BF16, triton_compiles


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def decoder_layer(form):
    def quantized(*shape):
        return gp.quantize(
            empty(*shape), form, input_scale=1.0 if form in ("nvfp4", "fp8_tensor") else None
        )

    experts = quantized(128, 768, 2048), quantized(128, 768, 2048), quantized(128, 2048, 768)
    attention, moe = {}, {}
    if form == "mxfp4":
        # As in gpt-oss, and more.
        attention = {"kv_dtype": "fp8", "window": 128, "softcap": 30.0, "sinks": empty(32)}
        moe = {
            "act_fn": "swigluoai",
            "up_bias": empty(128, 768),
            "expert_map": empty(256, dtype=torch.int32),
        }
    return torch.nn.ModuleList(
        [
            gp.Linear(quantized(4096, 2048)),
            gp.Linear(quantized(512, 2048)),
            gp.Linear(quantized(2048, 4096)),
            gp.PagedAttention(32, 4, 128, device="meta", **attention),
            gp.MoE(*experts, top_k=8, **moe),
        ]
    )


def step(layer, tokens):
    """Vary, along with the token count, all that Triton would otherwise specialise on."""
    q_proj, k_proj, o_proj, attention, moe = layer
    index = (torch.int32, torch.int64)[tokens % 2]
    x = empty(tokens, 2048)
    if tokens % 64 < 3:
        x = empty(tokens, 2056 + tokens % 2)[:, tokens % 64 * 4 :][:, :2048]
    q, k = q_proj(x).view(tokens, 32, 128), k_proj(x).view(tokens, 4, 128)
    cache = empty(17, 64, 4, 128, dtype=attention.spec.kv_dtype)
    attention.write(k, k, cache, cache, empty(tokens + 1, dtype=index)[1:])
    for seqs in {1, min(tokens, 3), min(tokens, 256)}:
        width = (1, 16, 17, 512)[(tokens + seqs) % 4]
        table, starts = empty(seqs, width, dtype=torch.int32), empty(seqs + 1, dtype=torch.int32)
        y = attention(q, cache, cache, table, starts[1:], starts, max_query_len=tokens - seqs + 1)
    moe(
        o_proj(y.view(tokens, 4096)),
        empty(tokens, 8, dtype=index),
        empty(tokens, 8, dtype=torch.float32),
    )


def main(target, form, max_tokens, cold=False):
    with gp.offline(target):
        layer = decoder_layer(form)
        binaries = 0 if cold else gp.warm_up(layer, max_tokens=int(max_tokens)).binaries
        with triton_compiles() as events:
            for tokens in range(1, int(max_tokens) + 1):
                step(layer, tokens)
    print(json.dumps({"warmed": binaries, "late": len(events)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
