"""A decoder's CUDA graphs: when they are captured, when they may run, and when they are dropped."""

import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from glowplug._util.integers import ceil_div
from glowplug._util.messages import give_warning
from glowplug.backends.choices import ChoicesBySubject, choices_in_force
from glowplug.decoder import LaunchChoice
from glowplug.errors import UnsupportedWarning
from glowplug.hf import graphs
from glowplug.hf.cache_memory import CacheMemory
from glowplug.hf.dependent_launch import TRIAL_TOKENS, DependentLaunch, check_decode_step
from glowplug.hf.eager_state import EagerState
from glowplug.hf.graph_scope import EXTRA_OUTPUTS, GraphScope
from glowplug.hf.hooks import has_user_hook
from glowplug.hf.inputs import position_axes
from glowplug.hf.report import ConversionReport
from glowplug.hf.sequences import Sequences
from glowplug.hf.step import Step
from glowplug.jit.runtime import runtime_for
from glowplug.models.families import FAMILIES
from glowplug.models.shapes import Settings
from glowplug.weights.failure import get_reload_error
from glowplug.weights.versions import weights_version

logger = logging.getLogger(__name__)

_NO_EXTRA_OUTPUTS = dict.fromkeys(EXTRA_OUTPUTS, False)
# Each set of graphs holds its own activations and logits. The one used longest ago is dropped.
MAX_GRAPH_SETS = 4


class DecoderState(EagerState):
    """Adds decode graphs, and keeps those valid too.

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
        super().__init__(decoder, cache_tokens)
        self.settings = settings
        # Weak, so that a deleted model frees its memory at once.
        self._model_ref: Callable[[], Any] = lambda: None
        self._forward_ref: Callable[[], Any] = weakref.ref(forward)
        self.dependent_launch = DependentLaunch(settings.pdl, report)
        self.step_in_capture: Step | None = None
        self.position_axes: int | None = None
        # The version of the weights at which the ranks of a split model last agreed.
        self._agreed_version = 0

        # Made when it is needed.
        self._scope: GraphScope | None = None
        # The key is whether the graphs include the head, and the settings of the adapters.
        self._graphs: dict[tuple[bool, Hashable], graphs.DecodeGraphs] = {}

        # `enable_graphs` sets these.
        self._capture_sizes: tuple[int, ...] = ()
        self._max_seq_len = 0
        self._takes_embeddings = False
        self._choices: ChoicesBySubject = {}
        self._has_failed_capture = False

    @property
    def has_graphs(self) -> bool:
        """Whether warmup has turned graphs on."""
        return bool(self._capture_sizes)

    def attach_model(self, model: nn.Module) -> None:
        """Name the language model around the decoder, so that graphs can take in its head."""
        self._model_ref = weakref.ref(model)

    def begin_replay(self) -> None:
        """A split model's graph makes collectives, in which it may wait for a rank that is dead."""
        if self._ranks.size > 1:
            self._ranks.health.begin_exchange()

    def _refresh(self) -> CacheMemory:
        old_memory, memory = self._memory, super()._refresh()
        if memory is not old_memory:
            self.dependent_launch.forget_check(memory.device)
        self.position_axes = position_axes(self.decoder)
        self._scope = None
        self._drop_outdated_graphs(memory)
        return memory

    def release_memory(self) -> None:
        self._graphs = {}
        self._scope = None
        super().release_memory()

    def restore_memory(self) -> None:
        """Capture what warmup would. Without graphs, the pools just grow as steps need them."""
        self.current_memory()
        if not self.has_graphs or get_reload_error(self.decoder):
            # A model that refuses to run is captured by its first step after the reload.
            return
        scope = self._current_scope()
        if scope.allows(with_head=False) and self.can_capture():
            # At its old size, a pool will not grow and have the graphs captured once more.
            self._regrow_pools()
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
        if not capture_sizes or not scope.can_capture or self._has_failed_capture:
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
        except BaseException as error:
            # Later steps run eagerly, and do not try again.
            self._capture_sizes = ()
            if not (_is_capture_error(error) and _is_described(self.decoder)):
                raise
            self._give_up_graphs(error)
            return
        logger.debug("Decode steps have CUDA graphs for batch sizes %s", capture_sizes)

    def _give_up_graphs(self, error: BaseException) -> None:
        """A described family's step has done what its trace on meta tensors did not show."""
        self._graphs = {}
        self._has_failed_capture = True
        device = self.current_memory().device
        # After a failed capture, torch's random generator refuses to draw until one has ended well.
        graphs.CudaRecorder(device)(lambda: torch.zeros(1, device=device))
        first_line = str(error).partition("\n")[0]
        reason = f"a step of {type(self.decoder).__name__} cannot be captured ({first_line:.120})"
        message = f"decode steps run without CUDA graphs, and so more slowly: {reason}"
        give_warning(message, UnsupportedWarning, stacklevel=2)
        self.dependent_launch.adopt(LaunchChoice(False, "decode steps have no CUDA graphs"))

    def can_capture(self) -> bool:
        """Whether the decoder is on a GPU, and does nothing that a CUDA graph cannot hold."""
        is_on_gpu = graphs.CudaRecorder.supports(self.current_memory().device)
        if not is_on_gpu or self._has_failed_capture or self._why_collectives_cannot_be_captured():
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


def _is_capture_error(error: BaseException) -> bool:
    """CUDA and torch have no class for these, but each of their messages names the capture."""
    return isinstance(error, RuntimeError) and "captur" in str(error)


def _is_described(decoder: Any) -> bool:
    """Whether its family is not in the table. A failed capture of one that is would be a bug."""
    return decoder.config.model_type.removesuffix("_text") not in FAMILIES
