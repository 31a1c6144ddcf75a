"""Which layer of a decoder block has which role. Its name says so, in configs and in profiles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from glowplug.formats import get_format
from glowplug.models.sharding import UnsupportedLayerError
from glowplug.ops import AttentionSpec, GemmSpec, MoeSpec, Spec
from glowplug.ops.block import BlockFeatures, BlockSpec

HEAD = "lm_head"
ROUTER = "router"
_ATTENTION = "self_attn"
_OUTPUT = "o_proj"
_DOWN = "down_proj"
_EXPERTS = "experts"
# Projections that may be joined: their names, by how many layers hold them.
_QKV = {3: ("q_proj", "k_proj", "v_proj"), 2: ("q_proj", "k_proj"), 1: ("qkv_proj",)}
_GATE_UP = {2: ("gate_proj", "up_proj"), 1: ("gate_up_proj",)}
# Every other role is a GEMM's.
_SPEC_TYPES: dict[str, type[Spec]] = {_ATTENTION: AttentionSpec, _EXPERTS: MoeSpec}
_EXPECTED_NAMES = (
    "q_proj, k_proj and v_proj (or qkv_proj), self_attn, o_proj, and then either gate_proj and "
    "up_proj (or gate_up_proj) with down_proj, or experts with an optional router"
)


def assemble_block(features: BlockFeatures, layers: Sequence[tuple[str, Spec]]) -> BlockSpec:
    """Return the block that these named layers make up.

    Raises:
        UnsupportedLayerError: The router is quantized.
        ValueError: A role is missing or taken twice, or the layers do not fit together.
    """
    names = sorted(name for name, _ in layers)
    if names not in _valid_names():
        raise ValueError(f"a block's layers must be {_EXPECTED_NAMES}; got {', '.join(names):.200}")
    for name, spec in layers:
        spec_type = _SPEC_TYPES.get(name, GemmSpec)
        if not isinstance(spec, spec_type):
            raise ValueError(f"the op of {name} must be {spec_type.op}, got {spec.op}")

    specs: dict[str, Any] = dict(layers)
    if ROUTER in specs:
        _check_router(specs[ROUTER], specs[_EXPERTS])
    return BlockSpec(
        features=features,
        qkv=_present(_QKV, specs),
        attention=specs[_ATTENTION],
        output=specs[_OUTPUT],
        gate_up=_present(_GATE_UP, specs),
        down=specs.get(_DOWN),
        moe=specs.get(_EXPERTS),
    )


def with_ranks(block: BlockSpec, ranks: Mapping[str, int]) -> BlockSpec:
    """`ranks` says for each named layer whose result is summed, over how many ranks."""
    mlp = _DOWN if block.moe is None else _EXPERTS
    return replace(block, attention_ranks=ranks.get(_OUTPUT, 1), mlp_ranks=ranks.get(mlp, 1))


def ranks_of_layers(block: BlockSpec) -> dict[str, int]:
    """Return the `ranks` for which `with_ranks` gives this block."""
    mlp = _DOWN if block.moe is None else _EXPERTS
    return {_OUTPUT: block.attention_ranks, mlp: block.mlp_ranks}


def name_layers(block: BlockSpec) -> list[tuple[str, Spec]]:
    """Return the named layers from which `assemble_block` makes this block."""
    feed_forward = (*_GATE_UP[len(block.gate_up)], _DOWN) if block.moe is None else (_EXPERTS,)
    names = (*_QKV[len(block.qkv)], _ATTENTION, _OUTPUT, *feed_forward)
    return list(zip(names, block.layers, strict=True))


def _valid_names() -> list[list[str]]:
    """Return each set of names that a block may have, sorted."""
    dense = [(*gate_up, _DOWN) for gate_up in _GATE_UP.values()]
    feed_forwards = [*dense, (_EXPERTS,), (ROUTER, _EXPERTS)]
    return [
        sorted((*qkv, _ATTENTION, _OUTPUT, *feed_forward))
        for qkv in _QKV.values()
        for feed_forward in feed_forwards
    ]


def _present(
    forms: Mapping[int, tuple[str, ...]], specs: Mapping[str, GemmSpec]
) -> tuple[GemmSpec, ...]:
    all_names = dict.fromkeys(name for names in forms.values() for name in names)
    return tuple(specs[name] for name in all_names if name in specs)


def _check_router(router: GemmSpec, moe: MoeSpec) -> None:
    if get_format(router.format).quantized:
        raise UnsupportedLayerError(f"the router is {router.format}, and must be unquantized")
    n, k = moe.global_experts or moe.num_experts, moe.hidden_size
    if (router.n, router.k) != (n, k):
        raise ValueError(f"router must be {n}x{k}, got {router.n}x{router.k}")
