"""Try each of transformers' causal families as a tiny block-FP8 checkpoint.

`python -m tests.hf.family_sweep [MODEL_TYPE ...]` prints a line for each family, and the counts.
"""

import re
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.layers.base import Layer
from glowplug.models import read_model
from tests.hf.exports import exported, small_model, stock_load, write
from tests.hf.support import error, transformers

BLOCK = 128
TOLERANCE = 1e-3
PROMPT, STEPS, PADDING = 9, 3, 3
FP8_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
# Exporters quantize the projections of the blocks, and leave these.
_NOT_QUANTIZED = re.compile(
    r"embed|conv|norm|vision|audio|\.(gate|router(\..+)?|\w+_gate)\.weight$"
)


@dataclass
class Result:
    """`outcome` is "matches", "wrong", "fails" (Glowplug raises) or "not built" (stock raises)."""

    outcome: str
    detail: str = ""
    is_moe: bool = False
    on_moe: bool = False
    is_paged: bool = False
    not_warmed: tuple = ()


def causal_families():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def to_block_fp8(weight):
    """Return the values, the scales, and the dense weight that they stand for."""
    n, k = weight.shape[-2:]
    padded = F.pad(weight.float().abs(), (0, -k % BLOCK, 0, -n % BLOCK))
    blocks = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    scales = blocks.amax((-3, -1)) / 448
    spread = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :n, :k]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def write_checkpoints(model, folder):
    """Return a block-FP8 checkpoint under the published names, and a dense one of its values."""
    tensors, config = exported(model, folder / "original")
    packed, dense, skipped = dict(tensors), dict(tensors), []
    for name, weight in tensors.items():
        is_stack = weight.ndim == 3 and min(weight.shape[1:]) >= 16
        is_matrix = weight.ndim == 2 and name.endswith(".weight")
        if not (is_stack or is_matrix):
            continue
        if re.search(r"\.[0-9]+\.", name) and not _NOT_QUANTIZED.search(name):
            ending = "_scale_inv"
            packed[name], packed[name + ending], dense[name] = to_block_fp8(weight)
        else:
            skipped.append(name.removesuffix(".weight"))
    quantization = FP8_CONFIG | {"modules_to_not_convert": skipped}
    return (
        write(folder / "packed", packed, config | {"quantization_config": quantization}),
        write(folder / "decoded", dense, config),
    )


@torch.no_grad()
def logits_of(model):
    """Those of a prefill, and those of `generate` on a padded batch that is fed fixed tokens."""
    ids = torch.randint(3, 100, (2, PROMPT + STEPS), generator=torch.Generator().manual_seed(0))
    prompt = ids[:, :PROMPT]
    mask = torch.ones_like(prompt)
    mask[1, :PADDING] = 0
    generated = model.generate(
        input_ids=prompt,
        attention_mask=mask,
        max_new_tokens=STEPS,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        forced_eos_token_id=None,
        prefix_allowed_tokens_fn=lambda row, so_far: [int(ids[row, len(so_far)])],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return [model(input_ids=prompt).logits, *generated.logits]


def has_experts(model):
    return any(re.search(r"experts|\.moe\.", name) for name, _ in model.named_parameters())


def try_family(model_type, folder, **changes):
    torch.manual_seed(0)
    try:
        packed, decoded = write_checkpoints(small_model(model_type, **changes), folder)
        stock = stock_load(decoded, attn_implementation="eager")
        expected = logits_of(stock)
        assert all(each.isfinite().all() for each in expected), "its logits are not finite"
    except Exception as failure:
        return Result("not built", repr(failure), is_moe=_config_has_experts(model_type))
    result = Result("fails", is_moe=has_experts(stock))
    try:
        model = gp.hf.load(packed, device="cpu", dtype=torch.float32, activations="a16")
        errors = [error(*pair) for pair in zip(logits_of(model), expected, strict=True)]
    except Exception as failure:
        result.detail = repr(failure)
        return result
    result.outcome = "matches" if all(each < TOLERANCE for each in errors) else "wrong"
    unsupported = model.glowplug_report.unsupported
    result.detail = "; ".join(dict.fromkeys(unsupported.values()))
    has_moe = any(isinstance(module, gp.MoE) for module in model.modules())
    result.on_moe = has_moe and not any(path.endswith(".experts") for path in unsupported)
    result.is_paged = any(hasattr(module, "paged") for module in model.modules())
    result.not_warmed = _specs_not_in_config(packed)
    return result


def _specs_not_in_config(folder):
    """Return the specs of a loaded model that warming up from its config would miss."""
    model = gp.hf.load(folder, device="cpu")
    loaded = {module.spec for module in model.modules() if isinstance(module, Layer)}
    # A config does not say that gate and up share their blocks of scales, as narrow stacks do.
    loaded = {replace(s, row_scales=False) if isinstance(s, gp.MoeSpec) else s for s in loaded}
    return tuple(loaded - {group.spec for group in read_model(folder).layers})


def _config_has_experts(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    classes = [config_class, *config_class.sub_configs.values()]
    return any(re.search("expert|moe_", name) for each in classes for name in dir(each))


def count(results):
    counts = Counter()
    for result in results:
        for group in ["all", "MoE"] if result.is_moe else ["all"]:
            counts[group, "families"] += 1
            counts[group, result.outcome] += 1
            counts[group, "with experts on MoE"] += result.on_moe
            counts[group, "with paged attention"] += result.is_paged
    return counts


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for model_type in model_types or causal_families():
        with tempfile.TemporaryDirectory() as folder:
            result = try_family(model_type, Path(folder))
        results.append(result)
        flags = [name for name in ("is_moe", "on_moe", "is_paged") if getattr(result, name)]
        late = [f"not warmed: {spec}" for spec in result.not_warmed]
        print(model_type, result.outcome, *flags, *late, f"{result.detail:.300}", flush=True)
    for (group, what), number in sorted(count(results).items()):
        print(f"{group}: {number} {what}")


if __name__ == "__main__":
    main(sys.argv[1:])
