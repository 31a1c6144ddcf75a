"""The cases of `glowplug check` for the fused decoder block.

A stack of two blocks runs on the fused kernels, so that the second takes the first one's parts.
Each block is compared with `decoder/unfused.py` on the same input. That calls the layers one by
one, and the command's other cases compare such layers with the float32 references.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glowplug._util.checks import check_dtype, dtype_name
from glowplug.bench.peers.base import Unavailable
from glowplug.bench.problems import Operands
from glowplug.decoder import DecoderBlock, unfused
from glowplug.formats import get_format
from glowplug.layers import LAYERS
from glowplug.ops import OPS, AttentionSpec, GemmSpec, MoeSpec, Spec
from glowplug.ops.attention import AttentionOp
from glowplug.ops.block import Batch, BlockFeatures, BlockSpec, Norm, Residual, Rotation
from glowplug.ops.samples import CallSize

# A block is no op, but `--op` selects its cases by this name.
BLOCK_OP = "block"

# The hidden size is long enough for split-K.
_HIDDEN, _HEADS, _KV_HEADS, _HEAD_DIM = 1024, 4, 2, 128
_MLP_WIDTH, _EXPERT_WIDTH, _EXPERTS = 512, 128, 4
# How strongly a token points at each of the experts that it is meant to choose.
_PREFERENCES = (0.8, 0.5)

SIZES = (
    # Attention splits the keys, and the qkv product and the router do the norms' work.
    CallSize(seqs=1, tokens=1, context=600),
    # Too many tokens for that, and so few keys that the new one matters.
    CallSize(seqs=17, tokens=1, context=9),
    CallSize(seqs=2, tokens=35, context=100),
)

# The relative error that a row may have with 16-bit activations.
_TOLERANCE = 0.03
# One last bit can move a quantized value to the next code. Each later quantizer then moves more
# values, until the two results differ about as much as either does from the exact one.
_QUANTIZED_TOLERANCES = {"fp8_block": 0.12, "nvfp4": 0.4}


class Design(NamedTuple):
    """What the blocks of one stack are made of."""

    mlp: str
    format: str
    activations: str
    qk_norm: bool

    def spec(self, dtype: torch.dtype) -> BlockSpec:
        calibrated = self.activations == "quantized" and get_format(self.format).shares_global_scale
        fields: dict[str, Any] = {
            "dtype": dtype,
            "format": self.format,
            "activations": self.activations,
            "calibrated": calibrated,
        }
        mlp: dict[str, Any]
        if self.mlp == "moe":
            mlp = {"moe": MoeSpec(_EXPERTS, _HIDDEN, _EXPERT_WIDTH, len(_PREFERENCES), **fields)}
        else:
            up = GemmSpec(_MLP_WIDTH, _HIDDEN, **fields)
            mlp = {"gate_up": (up, up), "down": GemmSpec(_HIDDEN, _MLP_WIDTH, **fields)}
        q_size, kv_size = _HEADS * _HEAD_DIM, _KV_HEADS * _HEAD_DIM
        return BlockSpec(
            features=BlockFeatures(qk_norm=self.qk_norm),
            qkv=tuple(GemmSpec(n, _HIDDEN, **fields) for n in (q_size, kv_size, kv_size)),
            attention=AttentionSpec(_HEADS, _KV_HEADS, _HEAD_DIM, dtype=dtype),
            output=GemmSpec(_HIDDEN, q_size, **fields),
            **mlp,
        )

    def __str__(self) -> str:
        name = f"{BLOCK_OP} {self.mlp} {self.format} activations={self.activations}"
        return f"{name} qk_norm" if self.qk_norm else name


DESIGNS = (
    Design("dense", "nvfp4", "a16", qk_norm=True),
    Design("dense", "fp8_block", "quantized", qk_norm=False),
    Design("dense", "nvfp4", "quantized", qk_norm=True),
    Design("dense", "int4", "a16", qk_norm=False),
    Design("moe", "fp8_block", "a16", qk_norm=True),
    Design("moe", "fp8_block", "quantized", qk_norm=True),
)


@dataclass(frozen=True)
class BlockCase:
    """A stack and the size of one call. It has what `glowplug check` uses of a `Case`."""

    design: Design
    dtype: torch.dtype
    call_size: CallSize

    @property
    def spec(self) -> BlockSpec:
        return self.design.spec(self.dtype)

    @property
    def layer(self) -> str:
        """The stack's name in a report."""
        return str(self.design)

    @property
    def size(self) -> str:
        """The call's name in a report."""
        return str(self.call_size)

    def to_dict(self) -> dict[str, Any]:
        """Return the case as JSON values, which `from_dict` takes back."""
        return {"op": BLOCK_OP, **asdict(self), "dtype": dtype_name(self.dtype)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "BlockCase":
        dtype = check_dtype("dtype", values["dtype"])
        return cls(Design(*values["design"]), dtype, CallSize(*values["call_size"]))


class BlockProblem:
    """A case with its random blocks and inputs, which do not depend on the cases before it."""

    def __init__(self, case: BlockCase, backend: str, device: torch.device) -> None:
        self._case, self._spec, self._backend = case, case.spec, backend
        self._random = Operands(device)
        # A row of signs for each expert.
        self._directions = self._random.normal(_EXPERTS, _HIDDEN).sign()
        self._blocks = [self._draw_block() for _ in range(2)]
        self._final_norm = self._draw_norm(_HIDDEN)
        self._embeddings = self._draw_embeddings()
        self._caches, self._batch = self._draw_caches_and_batch()
        angles = 3 * self._random.normal(case.call_size.total_tokens, _HEAD_DIM // 2)
        self._rotation = Rotation(angles.cos().to(case.dtype), angles.sin().to(case.dtype))

    def check(self) -> float:
        """Return the relative error of the worst row, or raise if that is too large."""
        errors = []
        residual = Residual(self._embeddings)
        for number, block in enumerate(self._blocks, start=1):
            if (why := block.why_unfused()) is not None:
                raise RuntimeError(f"the block did not run fused: {why}")
            residual, error = self._check_block(block, residual, f"block {number}")
            errors.append(error)
        features = self._spec.features
        norm = Norm(self._final_norm.weight, features.norm, features.norm_eps)
        result = self._blocks[-1].finish(residual, self._final_norm)
        expected = unfused.finish(residual, norm)
        return max(*errors, _compare(result, expected, _TOLERANCE, "the final norm"))

    def _check_block(
        self, block: DecoderBlock, residual: Residual, name: str
    ) -> tuple[Residual, float]:
        """Return the fused block's result, and the worst error of that and of its caches."""
        batch, rotation = self._batch, self._rotation
        caches, expected_caches = self._caches.clone(), self._caches.clone()
        before = unfused.finish(residual, None).float()
        k_cache, v_cache = expected_caches
        expected = unfused.run(block, block._tensors(), residual, k_cache, v_cache, batch, rotation)
        k_cache, v_cache = caches
        result = block(residual, k_cache, v_cache, batch, rotation)

        tolerance = self._tolerance(block)
        # Each slot's keys are a row, and so are its values.
        slots, expected_slots = (each.flatten(0, 2) for each in (caches, expected_caches))
        cache_error = _compare(slots, expected_slots, tolerance, f"the KV cache of {name}")
        # The stream that passes through would hide an error in what the block adds to it.
        added, expected_added = (unfused.finish(each, None) - before for each in (result, expected))
        return result, max(cache_error, _compare(added, expected_added, tolerance, name))

    def _tolerance(self, block: DecoderBlock) -> float:
        design = self._case.design
        is_quantized = design.activations == "quantized"
        own = _QUANTIZED_TOLERANCES[design.format] if is_quantized else _TOLERANCE
        # A layer that sums with atomics may be off by its own tolerance in each of the two runs.
        return own + 2 * max(layer.selection.plan.tolerance or 0 for layer in block.layers())

    def _draw_block(self) -> DecoderBlock:
        spec = self._spec
        modules: dict[str, Any] = {
            "attention_norm": self._draw_norm(_HIDDEN),
            "qkv": [self._draw_layer(each) for each in spec.qkv],
            "attention": self._draw_layer(spec.attention),
            "output": self._draw_layer(spec.output),
            "mlp_norm": self._draw_norm(_HIDDEN),
            "gate_up": [self._draw_layer(each) for each in spec.gate_up],
        }
        if spec.features.qk_norm:
            modules |= {name: self._draw_norm(_HEAD_DIM) for name in ("q_norm", "k_norm")}
        if spec.down is not None:
            modules["down"] = self._draw_layer(spec.down)
        if spec.moe is not None:
            modules["moe"] = self._draw_layer(spec.moe)
            # At this size, a token's two routing weights are about 0.7 and 0.3.
            modules["router"] = self._module_with(self._directions * 4 / _HIDDEN)
        return DecoderBlock(spec.features, **modules)

    def _draw_layer(self, spec: Spec) -> nn.Module:
        weights = self._random.new_weights(spec)
        arguments = OPS[spec.op].layer_arguments(spec, weights, self._random)
        return LAYERS[spec.op](**arguments, backend=self._backend).to(self._random.device)

    def _draw_norm(self, width: int) -> Any:
        return self._module_with(1 + self._random.normal(width) / 4)

    def _module_with(self, weight: Tensor) -> nn.Module:
        """A block reads only the weight of a norm or a router."""
        module = nn.Module()
        module.weight = nn.Parameter(weight.to(self._case.dtype), requires_grad=False)
        return module

    def _draw_embeddings(self) -> Tensor:
        """Each row leans so far toward two random experts that no rounding changes its route.

        That also keeps its mean square away from 1, so a norm's factor cannot be left out.
        """
        tokens = self._case.call_size.total_tokens
        chosen = self._random.normal(tokens, _EXPERTS).argsort()
        rows = self._random.normal(tokens, _HIDDEN)
        for rank, preference in enumerate(_PREFERENCES):
            rows += preference * self._directions[chosen[:, rank]]
        return rows.to(self._case.dtype)

    def _draw_caches_and_batch(self) -> tuple[Tensor, Batch]:
        """Return the keys and the values as one tensor, and the batch that reads them."""
        spec, size = self._spec.attention, self._case.call_size
        inputs = AttentionOp().sample_inputs(spec, size, self._random)
        # Attention averages its values. At this size, it adds about as much as the MLP does.
        v_cache = inputs.v_cache * size.context**0.5 / 3
        positions = torch.arange(size.context - size.tokens, size.context, device=v_cache.device)
        pages = inputs.page_table[:, positions // spec.page_size]
        slots = (pages * spec.page_size + positions % spec.page_size).flatten()
        batch = Batch(slots, inputs.page_table, inputs.seq_lens, inputs.cu_seqlens_q, size.tokens)
        return torch.stack([inputs.k_cache, v_cache]), batch


def _compare(result: Tensor, expected: Tensor, allowed: float, what: str) -> float:
    """Return the relative error of the worst row, or raise if it is more than `allowed`."""
    result, expected = result.float().flatten(1), expected.float().flatten(1)
    error = ((result - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    # Written so that an error of NaN fails too.
    if not error <= allowed:
        raise Unavailable(
            f"wrong answer in {what}: relative error {error:.3g}, where {allowed:g} is allowed"
        )
    return error
