"""What a decoder keeps on the device between steps: its cache's memory and its CUDA graphs."""

import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling

from glowplug._util.integers import ceil_div
from glowplug._util.messages import give_warning
from glowplug.backends.choices import ChoicesBySubject, choices_in_force
from glowplug.decoder import LaunchChoice
from glowplug.errors import UnsupportedWarning
from glowplug.hf import graphs
from glowplug.hf.cache_memory import CacheMemory, layers_with_a_cache
from glowplug.hf.dependent_launch import TRIAL_TOKENS, DependentLaunch, check_decode_step
from glowplug.hf.fixed_settings import FixedSettings
from glowplug.hf.graph_scope import EXTRA_OUTPUTS, GraphScope
from glowplug.hf.hooks import has_user_hook
from glowplug.hf.inputs import position_axes
from glowplug.hf.invariance import check_later_changes, invariant_torch_ops
from glowplug.hf.report import ConversionReport
from glowplug.hf.sequences import Sequences
from glowplug.hf.step import EagerSteps, Step
from glowplug.hf.structure import IMPLEMENTATION
from glowplug.jit.runtime import runtime_for
from glowplug.layers import MoE
from glowplug.layers.base import Layer
from glowplug.models.memory import is_paged
from glowplug.models.shapes import Settings
from glowplug.parallel.exchange import exchange_of
from glowplug.parallel.ranks import RankGroup
from glowplug.weights.failure import RefusalWatch, get_reload_error
from glowplug.weights.versions import weights_version

logger = logging.getLogger(__name__)

_NO_EXTRA_OUTPUTS = dict.fromkeys(EXTRA_OUTPUTS, False)
# Each set of graphs holds its own activations and logits. The one used longest ago is dropped.
MAX_GRAPH_SETS = 4


class DecoderState:
    """Keeps a decoder's pools and decode graphs valid when it is moved, cast or reloaded.

    It has no lock of its own: `PagedDecoder` holds one during steps and captures.

    There are two sets of graphs: with the model's head, and of the decoder alone. Warmup captures
    the first if it can. The other is captured when a step first needs it, as are the sets for
    other settings of the model's adapters.

    Attributes:
        dependent_launch: Whether graphs that are captured from now on use dependent launch.
        position_axes: The number of axes of multimodal RoPE, or None.
        step_in_capture: While the whole model is being captured, the step that its decoder runs.
    """

    def __init__(
        self,
        decoder: nn.Module,
        forward: Callable[..., Any],
        settings: Settings,
        cache_tokens: int | None,
        report: ConversionReport,
    ) -> None:
        # Weak, so that a deleted model frees its memory at once.
        self._decoder_ref = weakref.ref(decoder)
        self.settings = settings
        self._model_ref: Callable[[], Any] = lambda: None
        self._forward_ref: Callable[[], Any] = weakref.ref(forward)
        self.cache_tokens = cache_tokens
        self.dependent_launch = DependentLaunch(settings.pdl, report)
        self.step_in_capture: Step | None = None
        self._refusals = RefusalWatch()
        self._capacities_before_sleep: list[int] = []
        # The version of the weights at which the ranks of a split model last agreed.
        self._agreed_version = 0

        # `_refresh` sets these.
        self._memory: CacheMemory | None = None
        self._ranks = RankGroup(None)
        self._layers: list[Layer[Any]] = []
        self.position_axes: int | None = None
        self._has_experts = False
        self.eager_steps: EagerSteps
        self._fixed_settings: FixedSettings
        self._seen_rebind_count = -1

        # Made when it is needed.
        self._scope: GraphScope | None = None
        # The key is whether the graphs include the head, and the settings of the adapters.
        self._graphs: dict[tuple[bool, Hashable], graphs.DecodeGraphs] = {}

        # `enable_graphs` sets these.
        self._capture_sizes: tuple[int, ...] = ()
        self._max_seq_len = 0
        self._takes_embeddings = False
        self._choices: ChoicesBySubject = {}

    @property
    def decoder(self) -> Any:
        decoder = self._decoder_ref()
        if decoder is None:
            raise ReferenceError("the model has been deleted")
        return decoder

    @property
    def has_graphs(self) -> bool:
        """Whether warmup has turned graphs on."""
        return bool(self._capture_sizes)

    def attach_model(self, model: nn.Module) -> None:
        """Name the language model around the decoder, so that graphs can take in its head."""
        self._model_ref = weakref.ref(model)

    def current_memory(self) -> CacheMemory:
        """Return the pools, which are new ones if the model has moved or been cast."""
        if self._memory is None or self._seen_rebind_count != Layer.rebind_count:
            return self._refresh()
        return self._memory

    def current_ranks(self) -> RankGroup:
        """Return the ranks that run each step together. A whole model has one."""
        self.current_memory()
        return self._ranks

    def begin_replay(self) -> None:
        """A split model's graph makes collectives, in which it may wait for a rank that is dead."""
        if self._ranks.size > 1:
            self._ranks.health.begin_exchange()

    def attention_layers(self) -> list[Any]:
        """Return the layers that have pages."""
        self.current_memory()
        return [layer for layer in self._layers if is_paged(layer.spec)]

    def _refresh(self) -> CacheMemory:
        """Look at the decoder's layers again, and drop whatever no longer fits them."""
        modules = list(self.decoder.modules())
        layers = self._layers = layers_with_a_cache(self.decoder)
        self.position_axes = position_axes(self.decoder)
        specs = tuple(layer.spec for layer in layers)
        device = layers[0].device
        exchange = exchange_of(self.decoder)
        # Meta tensors do not communicate, so such a model may run on one of its ranks alone.
        self._ranks = (
            RankGroup(None) if exchange is None or device.type == "meta" else exchange.ranks
        )

        memory = self._memory
        if memory is None or memory.specs != specs or memory.device != device:
            memory = self._replace_memory(specs, device)
            self.dependent_launch.forget_check(device)

        self._has_experts = any(isinstance(module, MoE) for module in modules)
        self._fixed_settings = FixedSettings(self.decoder)
        self._seen_rebind_count = Layer.rebind_count
        self._scope = None
        self._drop_outdated_graphs(memory)
        self._release_replaced_modules()
        return memory

    def _replace_memory(self, specs: Sequence[Any], device: torch.device) -> CacheMemory:
        """Give the layers new pools, which are still empty."""
        memory = self._memory = CacheMemory(specs, device, self.cache_tokens, self._ranks)
        self.eager_steps = EagerSteps(memory)
        memory.give_to(self._layers)
        return memory

    def _release_replaced_modules(self) -> None:
        fused = getattr(self.decoder, "glowplug_fused", None)
        if fused is not None:
            fused.release_replaced_modules()

    def release_memory(self) -> None:
        """Give up the pages and the graphs, and all references to the model's tensors."""
        self._graphs = {}
        self._scope = None
        self._release_replaced_modules()
        memory = self._memory
        if memory is not None:
            capacities = [each.capacity for each in memory.all_pools]
            if any(capacities):
                self._capacities_before_sleep = capacities
            self._replace_memory(memory.specs, memory.device)
            memory.close()

    def restore_memory(self) -> None:
        """Capture what warmup would. Without graphs, the pools just grow as steps need them."""
        memory = self.current_memory()
        if not self.has_graphs or get_reload_error(self.decoder):
            # A model that refuses to run is captured by its first step after the reload.
            return
        scope = self._current_scope()
        if scope.allows(with_head=False) and self.can_capture():
            # At its old size, a pool will not grow and have the graphs captured once more.
            for pool, capacity in zip(
                memory.all_pools, self._capacities_before_sleep, strict=False
            ):
                pool.make_room(capacity)
            self.current_graphs(with_head=scope.allows(with_head=True))

    def _drop_outdated_graphs(self, memory: CacheMemory) -> None:
        self._graphs = {
            key: captured
            for key, captured in self._graphs.items()
            if not captured.is_stale(memory) and not captured.modules_have_changed()
        }

    def _current_scope(self) -> GraphScope:
        memory = self.current_memory()
        if self._scope is None or self._scope.changed():
            # A new scope sees only later changes, so the graphs are checked for earlier ones.
            self._drop_outdated_graphs(memory)
            self._scope = GraphScope(self._model_ref(), self.decoder, self._forward_ref())
        return self._scope

    def check_can_run(self) -> None:
        """Raise if the model is in no state to run a step. Call `current_memory` first."""
        decoder = self.decoder
        # A replay calls no module, so none could refuse.
        self._refusals.check(decoder)
        config = decoder.config
        attention_changed = config._attn_implementation != IMPLEMENTATION
        experts_changed = self._has_experts and config._experts_implementation != IMPLEMENTATION
        if attention_changed or experts_changed:
            raise ValueError("the attention and experts of a model on Glowplug cannot be changed")
        self._fixed_settings.check()

    def check_can_extend(self, sequences: Sequences) -> None:
        """As `check_can_run`, and raise if the batch has what no step may build on."""
        self.check_can_run()
        version = weights_version(self.decoder)
        if version != self._agreed_version:
            # A reload may have given new storage to a layer of only some ranks.
            self._agreed_version = version
            if self.has_graphs:
                self.agree_with_other_ranks()
        sequences.check_can_extend(version)

    def agree_with_other_ranks(self) -> None:
        """See to it that all ranks of a split model make the same collectives in their steps.

        A graph pads its batch, a capture runs steps of its own, and fused blocks may exchange
        other tensors than modules do. So all ranks must replay, capture and fuse alike.

        Raises:
            ValueError: They would not, as when only one of them has a hook.
        """
        memory = self.current_memory()
        if self._ranks.size == 1:
            return
        coverage = None
        if self.has_graphs:
            scope = self._current_scope()
            with torch.no_grad():
                coverage = {"decoder": scope.allows(False), "head": scope.allows(True)}
            # Without a hook on the model, greedy decoding queues one more step than it needs.
            model = self._model_ref()
            coverage["greedy loop"] = model is not None and not has_user_hook(model)
        self._ranks.check_same(
            {
                "batch sizes with CUDA graphs": self._capture_sizes,
                "max_seq_len of CUDA graphs": self._max_seq_len,
                "parts that hooks leave to CUDA graphs": coverage,
                "number of fused blocks": len(self.dependent_launch.report.fused),
            }
        )
        if self.has_graphs:
            self._drop_outdated_graphs(memory)
            own_sets = [with_head for with_head, _ in self._graphs]
            if any(sets != own_sets for sets in self._ranks.gather(own_sets)):
                self._graphs = {}

    def run_eagerly(self, step: Step, **arguments: Any) -> Any:
        """Run the fused blocks if they suit the call, and otherwise the decoder's own `forward`."""
        decoder = self.decoder
        check_later_changes(decoder)
        fused = getattr(decoder, "glowplug_fused", None)
        if fused is not None and not is_compiling():
            output = fused.try_step(step, arguments)
            if output is not None:
                return output
        # transformers hands `step` down to each attention module.
        with invariant_torch_ops(decoder):
            return type(decoder).forward(
                decoder, **arguments, use_cache=False, return_dict=True, glowplug_step=step
            )

    def enable_graphs(
        self, capture_sizes: tuple[int, ...], max_seq_len: int, max_tokens: int
    ) -> None:
        """Capture a graph for each batch size, unless the decoder cannot be captured.

        capture_sizes: in ascending order.
        """
        memory, scope = self.current_memory(), self._current_scope()
        if capture_sizes and (reason := self._why_collectives_cannot_be_captured()):
            message = f"decode steps run without CUDA graphs, and so more slowly: {reason}"
            give_warning(message, UnsupportedWarning, stacklevel=2)
            self.dependent_launch.adopt(LaunchChoice(False, reason))
            return
        if not capture_sizes or not scope.can_capture:
            if not self.has_graphs:
                self.dependent_launch.adopt(LaunchChoice(False, "decode steps have no CUDA graphs"))
            return
        self._refusals.check(self.decoder)
        # Growing later would move the pages, and the graphs would have to be captured again.
        memory.make_room(max_seq_len, num_rows=capture_sizes[-1], max_tokens=max_tokens)
        inputs = capture_sizes, max_seq_len, scope.takes_embeddings
        if inputs != (self._capture_sizes, self._max_seq_len, self._takes_embeddings):
            self._graphs = {}
            self._capture_sizes, self._max_seq_len, self._takes_embeddings = inputs
        choices = choices_in_force(runtime_for(memory.device))
        if choices != self._choices:
            # Tuning has picked other kernels than those in the graphs.
            self._graphs = {}
            self._choices = choices
        self.agree_with_other_ranks()
        # Steps that need gradients use no graphs, but the others do.
        with torch.no_grad():
            covers_decoder = scope.allows(with_head=False)
        if not covers_decoder:
            logger.info("Decode steps run without CUDA graphs until the model's hooks are removed")
            self.dependent_launch.decide_without_check(
                memory.device, "hooks kept it from its check"
            )
            return
        try:
            with torch.no_grad():
                with_head = scope.allows(with_head=True)
            self._decide_dependent_launch(with_head=with_head)
            self.current_graphs(with_head=with_head)
        except BaseException:
            # Later steps run eagerly, and do not try again.
            self._capture_sizes = ()
            raise
        logger.debug("Decode steps have CUDA graphs for batch sizes %s", capture_sizes)

    def can_capture(self) -> bool:
        """Whether the decoder is on a GPU, and does nothing that a CUDA graph cannot hold."""
        is_on_gpu = graphs.CudaRecorder.supports(self.current_memory().device)
        if not is_on_gpu or self._why_collectives_cannot_be_captured():
            return False
        return self._current_scope().can_capture

    def _why_collectives_cannot_be_captured(self) -> str | None:
        if self._ranks.size == 1 or self.current_memory().device.type != "cuda":
            return None
        backends = dist.get_backend_config(self._ranks.group)
        if "cuda:nccl" in backends:
            return None
        return f"only NCCL's collectives can be captured, and the group has {backends}"

    def suits_external_graphs(self) -> bool:
        """Whether a graph of the whole model would also skip none of the user's code."""
        with torch.no_grad():
            return self.can_capture() and self._current_scope().allows(with_head=True)

    def decide_launch_for_external_graphs(self) -> None:
        """Decide on dependent launch, unless the model's own graphs have done so."""
        if self.has_graphs:
            return
        # The model's own pools stay empty: with a limit, they would take all their room at once.
        own = self.current_memory()
        memory = CacheMemory(own.specs, own.device)
        for pool in memory.pools:
            pool.reserve(ceil_div(TRIAL_TOKENS, memory.page_size))
        pages = memory.pages_by_layer(self._layers)

        def decode(input_ids: Tensor, position_ids: Tensor, step: Step) -> Any:
            return self._run_decoder(input_ids, position_ids, replace(step, pages=pages))

        check = partial(
            check_decode_step, self.decoder, decode, memory, batch_size=1, max_seq_len=TRIAL_TOKENS
        )
        self.dependent_launch.decide(memory.device, check)

    def _decide_dependent_launch(self, *, with_head: bool) -> None:
        """Only the smallest batch is checked: it has the most to gain, and is the quickest."""
        memory = self.current_memory()
        check = partial(
            check_decode_step,
            self.decoder,
            self._run_model if with_head else self._run_decoder,
            memory,
            batch_size=self._capture_sizes[0],
            max_seq_len=self._max_seq_len,
        )
        was_enabled = self.dependent_launch.enabled
        if self._ranks.size == 1:
            self.dependent_launch.decide(memory.device, check)
        else:
            # The check may end early on one rank, and its times would include waits for others.
            self.dependent_launch.decide_without_check(
                memory.device, "a split model is not checked"
            )
        if self.dependent_launch.enabled != was_enabled:
            self._graphs = {}
        self.agree_with_other_ranks()

    def can_replay(
        self, num_rows: int, sequences: Sequences, options: dict[str, Any], *, with_head: bool
    ) -> bool:
        """Whether a graph covers a step that adds one token to each row of `sequences`.

        options: the arguments of `forward` besides the ids, their positions, mask and cache.
        """
        if not self._capture_sizes or num_rows > self._capture_sizes[-1]:
            return False
        if sequences.draft_start is not None:
            # A graph would put the token into the recurrent states.
            return False
        may_be_full = sequences.num_positions >= self._max_seq_len
        if may_be_full and sequences.lengths.max(initial=0) >= self._max_seq_len:
            return False
        for value in options.values():
            if value is not None and value is not False:
                return False
        scope = self._current_scope()
        # Where the call does not say, the config decides.
        for name in scope.default_outputs:
            if options.get(name) is None:
                return False
        return scope.allows(with_head) and graphs.CudaRecorder.supports(
            self.current_memory().device
        )

    def current_graphs(self, *, with_head: bool) -> graphs.DecodeGraphs:
        """Return a set of graphs, captured again if a tensor that they point to has moved."""
        memory = self.current_memory()
        scope = self._scope or self._current_scope()
        key = with_head, scope.adapters.settings()
        # Taking a set out and putting it back keeps the sets in the order of their last use.
        captured = self._graphs.pop(key, None)
        if captured is None or captured.is_stale(memory):
            # Free the old graphs' memory before the new ones take theirs.
            del captured
            self._make_room_for_graphs(memory)
            captured = self.capture(
                self._capture_sizes,
                with_head=with_head,
                dependent_launch=self.dependent_launch.enabled,
            )
        self._graphs[key] = captured
        return captured

    def _make_room_for_graphs(self, memory: CacheMemory) -> None:
        usable = [(key, old) for key, old in self._graphs.items() if not old.is_stale(memory)]
        self._graphs = dict(usable[-(MAX_GRAPH_SETS - 1) :])

    def capture(
        self, batch_sizes: Sequence[int], *, with_head: bool, dependent_launch: bool
    ) -> graphs.DecodeGraphs:
        """Capture new graphs, and leave those in use as they are."""
        memory = self.current_memory()
        # A step runs all layers, so each needs its tensors.
        for pool in memory.all_pools:
            pool.reserve(1)
        return graphs.DecodeGraphs(
            self._model_ref() if with_head else self.decoder,
            self._run_model if with_head else self._run_decoder,
            memory,
            position_axes=self.position_axes,
            embedding=None if with_head else self.embedding_for_graphs(),
            unused=self._current_scope().towers,
            batch_sizes=batch_sizes,
            max_seq_len=self._max_seq_len,
            with_head=with_head,
            dependent_launch=dependent_launch,
        )

    def embedding_for_graphs(self) -> Tensor | None:
        """Return the embedding's weight if graphs of the decoder alone take its rows, not ids."""
        if not self._takes_embeddings:
            return None
        weight: Tensor = self.decoder.get_input_embeddings().weight
        return weight

    def _run_decoder(self, tokens: Tensor, position_ids: Tensor, step: Step) -> Any:
        inputs = {"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens}
        return self.run_eagerly(step, **inputs, position_ids=position_ids, **_NO_EXTRA_OUTPUTS)

    def _run_model(self, input_ids: Tensor, position_ids: Tensor, step: Step) -> Any:
        """Run the model's own `forward`, with whatever it does before and after its decoder."""
        model = self._model_ref()
        self.step_in_capture = step
        try:
            return type(model).forward(
                model,
                input_ids=input_ids,
                position_ids=position_ids,
                use_cache=False,
                return_dict=True,
                **_NO_EXTRA_OUTPUTS,
            )
        finally:
            self.step_in_capture = None
