"""A transformers decoder's loop over its blocks, with `DecoderBlock`s in their place."""

import inspect
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from glowplug.decoder import Batch, BlockFeatures, DecoderBlock, Residual, Rotation, splitting
from glowplug.hf.cache import CACHE_ARGUMENTS
from glowplug.hf.fused.families import Family
from glowplug.hf.fused.survey import Survey
from glowplug.hf.graph_scope import EXTRA_OUTPUTS
from glowplug.hf.invariance import invariant_torch_ops
from glowplug.hf.media import ROPE_AXES
from glowplug.hf.paged_modules import lookahead_for
from glowplug.hf.report import BlockStates
from glowplug.hf.step import Step
from glowplug.jit.runtime import runtime_for
from glowplug.layers import PagedAttention
from glowplug.parallel.exchange import Exchange, exchange_of
from glowplug.parallel.thresholds import can_ask_other_ranks, thresholds_of

_INPUTS = ("input_ids", "inputs_embeds", "position_ids")
_DEEPSTACK_INPUTS = ("visual_pos_masks", "deepstack_visual_embeds")


class FusedDecoder:
    """Runs a decoder's steps. It is the decoder's attribute `glowplug_fused`.

    Its `DecoderBlock`s share the decoder's modules, but are not in its tree of modules. They are
    made again when those change, and in a copy of the model.

    Args:
        features: For each block, its features by the config, or the reason why it has none.
        states: The report's record of which blocks are fused, which this object keeps current.
    """

    def __init__(
        self,
        decoder: nn.Module,
        family: Family,
        features: Sequence[BlockFeatures | str],
        states: BlockStates,
    ) -> None:
        # Weak, so that a deleted model frees its memory at once.
        self._decoder_ref = weakref.ref(decoder)
        self._family = family
        self._features = tuple(features)
        self._states = states
        self._survey: Survey | None = None
        # That of a split model. It is found along with the survey.
        self._exchange: Exchange | None = None
        parameters = inspect.signature(type(decoder).forward).parameters
        self._cache_name = next(name for name in CACHE_ARGUMENTS if name in parameters)
        states.follow(self.why_unfused)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._decoder_ref(), self._family, self._features, self._states

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        FusedDecoder.__init__(self, *state)

    def _current_survey(self) -> Survey:
        survey = self._survey
        if survey is None or survey.is_stale():
            decoder: Any = self._decoder_ref()
            survey = self._survey = Survey(decoder, self._family, self._features)
            self._exchange = exchange_of(decoder)
        return survey

    def release_replaced_modules(self) -> None:
        """Let go of modules and parameters that have left the model, so that they can be freed."""
        if self._survey is not None and self._survey.is_stale():
            self._survey = None

    def why_unfused(self) -> list[str | None]:
        """Return for each block why an ordinary step would not run it fused now, or None."""
        blocks = self._current_survey().current_blocks()
        return [block if isinstance(block, str) else None for block in blocks]

    # Where `torch.compile` runs the caller eagerly, it would still trace this function.
    @torch.compiler.disable
    def try_step(self, step: Step, arguments: Mapping[str, Any]) -> Any:
        """Return the decoder's output, or None if this step needs transformers' own `forward`."""
        decoder: Any = self._decoder_ref()
        if len(step.slots) == 0:
            return None
        survey = self._current_survey()
        needs_gradient = torch.is_grad_enabled() and any(
            each.requires_grad for each in survey.parameters
        )
        can_fuse = not needs_gradient and _are_ordinary(arguments, decoder.config, self._family)
        blocks = survey.blocks_for_step() if can_fuse else []
        if self._exchange is not None and not _do_ranks_fuse_alike(self._exchange, blocks, step):
            return None
        if all(isinstance(block, str) for block in blocks):
            return None

        hidden = self._run(decoder, survey, blocks, step, arguments)
        if self._family.output is not None:
            output_type = getattr(sys.modules[self._family.module_name], self._family.output)
            return output_type(last_hidden_state=hidden)
        if self._family.experts is None:
            return BaseModelOutputWithPast(last_hidden_state=hidden)
        return MoeModelOutputWithPast(last_hidden_state=hidden)

    def _run(
        self,
        decoder: Any,
        survey: Survey,
        blocks: Sequence[DecoderBlock | str],
        step: Step,
        arguments: Mapping[str, Any],
    ) -> Any:
        embeddings = arguments.get("inputs_embeds")
        if embeddings is None:
            # An adapter on the embedding has a matrix product.
            with invariant_torch_ops(decoder):
                embeddings = decoder.embed_tokens(arguments["input_ids"])
        if self._family.has_multipliers:
            embeddings = embeddings * decoder.embedding_multiplier

        position_ids = arguments["position_ids"]
        if self._family.multimodal_rope:
            position_ids = _on_rope_axes(position_ids)
        tokens = _Tokens(embeddings, step.token_indices)
        angles = {
            layer_type: _Angles(decoder.rotary_emb, embeddings, position_ids, layer_type, tokens)
            for layer_type in dict.fromkeys(survey.layer_types)
        }
        stream = _Stream(embeddings, tokens, step)
        block_options: dict[str, Any] = {self._cache_name: None}
        if self._family.is_gemma4:
            block_options["shared_kv_states"] = {}
        deepstack = arguments.get("deepstack_visual_embeds")
        num_deepstack = 0 if deepstack is None else len(deepstack)
        for index, (module, block, layer_type) in enumerate(
            zip(decoder.layers, blocks, survey.layer_types, strict=True)
        ):
            if isinstance(block, str) or stream.needs_gradient():
                with invariant_torch_ops(decoder):
                    output = module(
                        stream.value(),
                        attention_mask=None,
                        position_embeddings=angles[layer_type].embeddings,
                        position_ids=position_ids,
                        use_cache=False,
                        glowplug_step=step,
                        **block_options,
                    )
                stream.replace(output)
            else:
                stream.run(block, angles[layer_type])
            if deepstack is not None and index < num_deepstack:
                is_visual = arguments.get("visual_pos_masks")
                stream.replace(
                    decoder._deepstack_process(stream.value(), is_visual, deepstack[index])
                )

        with invariant_torch_ops(decoder):
            if survey.can_fuse_final_norm:
                return stream.normalized(decoder.norm)
            return decoder.norm(stream.value())


def _do_ranks_fuse_alike(
    exchange: Exchange, blocks: Sequence[DecoderBlock | str], step: Step
) -> bool:
    """Whether all ranks' blocks make the same collectives, although only one may have a hook.

    Those of a fused block and an unfused one differ only under sequence parallelism, and in a
    padded batch, whose padding the fused one leaves out. Only such a step waits for the answers.
    """
    device = step.slots.device
    if runtime_for(device) is None or not can_ask_other_ranks(device):
        return True
    is_padded = step.token_indices is not None
    if not (is_padded or thresholds_of(exchange, device).splits_tokens(len(step.slots))):
        return True
    fused = {index: block for index, block in enumerate(blocks) if not isinstance(block, str)}
    comparing = [index for index, block in fused.items() if splitting.must_compare_layouts(block)]
    is_usual = len(fused) == len(blocks) > 0 and not comparing
    # None takes one collective, and not two.
    own = None if is_usual else [list(fused), comparing]
    if all(other == own for other in exchange.ranks.gather(own)):
        return True
    # If a back end has changed on one rank alone, all must compare again.
    splitting.forget_layouts(exchange)
    return False


def _are_ordinary(arguments: Mapping[str, Any], config: Any, family: Family) -> bool:
    """Whether a call asks for the last hidden states of one kind of input, and nothing else."""
    inputs = _INPUTS + _DEEPSTACK_INPUTS if family.has_deepstack else _INPUTS
    for name, value in arguments.items():
        if name not in inputs and _is_set(value):
            return False
    for name in EXTRA_OUTPUTS:
        if arguments.get(name) is None and _is_set(getattr(config, name, None)):
            return False
    has_ids = arguments.get("input_ids") is not None
    has_embeddings = arguments.get("inputs_embeds") is not None
    position_ids = arguments.get("position_ids")
    if has_ids == has_embeddings or position_ids is None:
        return False
    if family.multimodal_rope and position_ids.ndim == 3:
        return len(position_ids) in (1, ROPE_AXES, ROPE_AXES + 1)
    return position_ids.ndim == 2


def _on_rope_axes(position_ids: Tensor) -> Tensor:
    """Return `[3, batch, positions]`. A fourth axis comes first, and serves only for masks."""
    if position_ids.ndim == 3:
        position_ids = position_ids[-ROPE_AXES:]
    return position_ids.expand(ROPE_AXES, -1, -1)


def _is_set(option: Any) -> bool:
    # 0 is set: `output_hidden_states=0` asks for the first of them.
    return option is not None and option is not False


class _Tokens:
    """Converts between transformers' `[batch, positions, width]` and a block's `[tokens, width]`.

    Args:
        indices: As `Step.token_indices`.
    """

    def __init__(self, embeddings: Tensor, indices: Tensor | None) -> None:
        self._batch, self._positions, _ = embeddings.shape
        self._indices = indices

    def gather(self, padded: Tensor) -> Tensor:
        """Return the rows of the tokens. `padded` may be the same for each row of the batch."""
        rows = padded.expand(self._batch, self._positions, -1).flatten(0, 1)
        if self._indices is not None:
            rows = rows[self._indices]
        # The kernels take any stride between rows. For another layout, each block would copy.
        return rows if rows.stride(1) == 1 else rows.contiguous()

    def scatter(self, rows: Tensor) -> Tensor:
        """Put the tokens' rows in their places, with zeros for padding."""
        if self._indices is not None:
            padded = rows.new_zeros(self._batch * self._positions, rows.shape[1])
            rows = padded.index_copy_(0, self._indices, rows)
        return rows.unflatten(0, (self._batch, self._positions))


class _Angles:
    """The result of the model's rotary module for one step and type of layer.

    Attributes:
        embeddings: The cosines and sines, as transformers' blocks take them.
    """

    def __init__(
        self,
        rotary: nn.Module,
        hidden: Tensor,
        position_ids: Tensor,
        layer_type: str | None,
        tokens: _Tokens,
    ) -> None:
        if layer_type is None:
            self.embeddings = rotary(hidden, position_ids)
        else:
            self.embeddings = rotary(hidden, position_ids, layer_type)
        self._tokens = tokens
        self._rotation: Rotation | None = None

    def rotation_for(self, block: DecoderBlock) -> Rotation | None:
        features = block.features
        if features.rope == "none":
            return None
        if self._rotation is None:
            # One angle for each pair comes first. Most families then repeat them.
            num_pairs = features.rotated_dim(block.attention.spec.head_dim) // 2
            cos, sin = (self._tokens.gather(each[..., :num_pairs]) for each in self.embeddings)
            self._rotation = Rotation(cos, sin)
        return self._rotation


class _Stream:
    """The residual stream, in the form that the last block has left it.

    That is a padded tensor after one of transformers' blocks, and a `Residual` after a fused one.
    """

    def __init__(self, embeddings: Tensor, tokens: _Tokens, step: Step) -> None:
        self._tokens = tokens
        self._step = step
        # By all that a layer's batch depends on: its window, and whether it is bidirectional.
        self._batches: dict[tuple[int | None, bool], Batch] = {}
        self._state: Tensor | tuple[DecoderBlock, Residual] = embeddings

    def needs_gradient(self) -> bool:
        """Whether the inputs, or a hook, have brought in a tensor that autograd follows."""
        state = self._state
        return isinstance(state, Tensor) and state.requires_grad and torch.is_grad_enabled()

    def replace(self, hidden: Tensor) -> None:
        self._state = hidden

    def run(self, block: DecoderBlock, angles: _Angles) -> None:
        if isinstance(self._state, Tensor):
            residual = Residual(self._tokens.gather(self._state).contiguous())
        else:
            _, residual = self._state
        pages = self._step.pages_of(block.attention)
        rotation = angles.rotation_for(block)
        batch = self._batch_of(block.attention)
        self._state = block, block.forward(residual, pages.k, pages.v, batch, rotation)

    def _batch_of(self, layer: PagedAttention) -> Batch:
        step, key = self._step, (layer.spec.window, layer.spec.bidirectional)
        batch = self._batches.get(key)
        if batch is None:
            batch = self._batches[key] = Batch(
                slots=step.slots_of(layer),
                page_table=step.page_table_of(layer),
                seq_lens=step.seq_lens,
                cu_seqlens_q=step.cu_seqlens_q,
                max_query_len=step.max_query_len,
            ).with_lookahead(lookahead_for(layer, step))
        return batch

    def value(self) -> Tensor:
        """Return the stream as `[batch, positions, hidden_size]`."""
        if isinstance(self._state, Tensor):
            return self._state
        block, residual = self._state
        return self._tokens.scatter(block.finish(residual))

    def normalized(self, norm: Any) -> Tensor:
        """Return `norm(self.value())`, in one launch after a fused block."""
        if isinstance(self._state, Tensor):
            return norm(self._state)
        block, residual = self._state
        return self._tokens.scatter(block.finish(residual, norm))
