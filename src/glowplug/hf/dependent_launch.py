"""Decide whether a model's decode graphs use programmatic dependent launch."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glowplug._util.checks import check_choice
from glowplug._util.integers import ceil_div
from glowplug.decoder.dependent_launch import LaunchChoice, check_dependent_launch, why_unavailable
from glowplug.hf.cache_memory import CacheMemory
from glowplug.hf.graphs import DecodeFunction
from glowplug.hf.inputs import position_axes
from glowplug.hf.pages import PagePool
from glowplug.hf.report import ConversionReport
from glowplug.hf.sequences import Sequences
from glowplug.hf.step import DevicePageTables, GraphInputs
from glowplug.models.shapes import check_pdl

logger = logging.getLogger(__name__)

VARIABLE = "GLOWPLUG_PDL"
_MODES_BY_VALUE = {"auto": "auto", "on": "on", "off": "off", "1": "on", "0": "off"}
# The length of the trial's sequences, if the limits allow it. Attention then has several splits.
TRIAL_TOKENS = 1024


def resolve_pdl(setting: str | bool) -> str:
    """Return "auto", "on" or "off". `GLOWPLUG_PDL` decides where the setting is "auto"."""
    mode = check_pdl("pdl", setting)
    if mode != "auto":
        return mode
    value = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    return _MODES_BY_VALUE[check_choice(VARIABLE, value, _MODES_BY_VALUE)]


class _CannotCheckNow(Exception):
    """The check could not be run, so a later warmup may try again."""


class DependentLaunch:
    """Holds the choice for one model, and keeps the model's report up to date with it.

    Attributes:
        enabled: Whether graphs that are captured from now on use dependent launch.
    """

    def __init__(self, setting: str, report: ConversionReport) -> None:
        self._setting = setting
        self.report = report
        self.enabled = False
        self._checked: LaunchChoice | None = None
        # A copy of a model has not been warmed up, whatever the original's report said.
        report.dependent_launch = None

    def decide(self, device: torch.device, check: Callable[[], LaunchChoice]) -> None:
        """Follow the settings. If they say "auto", follow `check`, which runs only once."""
        choice = self._forced_choice(device) or self._checked
        if choice is None:
            try:
                choice = self._checked = check()
            except _CannotCheckNow as obstacle:
                choice = LaunchChoice(False, str(obstacle))
        self.adopt(choice)

    def decide_without_check(self, device: torch.device, obstacle: str) -> None:
        """As `decide`, when `obstacle` keeps the check from being run."""
        self.adopt(self._forced_choice(device) or self._checked or LaunchChoice(False, obstacle))

    def forget_check(self, device: torch.device) -> None:
        """Call this when the model has moved or been cast, and so runs other kernels."""
        self._checked = None
        if self.report.dependent_launch is not None:
            self.decide_without_check(device, "the model has moved or been cast since warmup")

    def adopt(self, choice: LaunchChoice) -> None:
        self.enabled = choice.enabled
        self.report.dependent_launch = str(choice)
        logger.debug("Dependent launch is %s", choice)

    def _forced_choice(self, device: torch.device) -> LaunchChoice | None:
        """Return the choice that the settings or the device force, if they do."""
        mode = resolve_pdl(self._setting)
        source = VARIABLE if self._setting == "auto" else "the setting pdl"
        if mode == "off":
            return LaunchChoice(False, f"{source} turns it off")
        if reason := why_unavailable(device):
            return LaunchChoice(False, reason)
        if mode == "on":
            return LaunchChoice(True, f"{source} turns it on, without a check")
        return None


def check_decode_step(
    decoder: Any, decode: DecodeFunction, memory: CacheMemory, *, batch_size: int, max_seq_len: int
) -> LaunchChoice:
    """Try `decode` both ways, on sequences of random keys and values in free pages of `memory`.

    No pool grows, and the pages and states that caches hold are neither read nor written.
    """
    free_pages = min(pool.capacity - pool.used for pool in memory.pools)
    num_rows = min(batch_size, *(pool.capacity - pool.used for pool in memory.all_pools))
    if num_rows == 0:
        raise _CannotCheckNow("the KV cache has no free page to check it on")
    length = min(
        TRIAL_TOKENS,
        max_seq_len,
        getattr(decoder.config, "max_position_embeddings", None) or max_seq_len,
        free_pages // num_rows * memory.page_size,
    )
    vocabulary = decoder.get_input_embeddings().num_embeddings

    with torch.inference_mode(False), torch.no_grad(), _trial_sequences() as sequences:
        slots = sequences.extend(memory, np.ones((num_rows, length), bool))
        last_slots = [each.reshape(num_rows, length)[:, -1] for each in slots]
        for table in sequences.tables:
            _fill_at_random(table.pool, table.held_pages(sequences.lengths).tolist())
        tables = DevicePageTables(memory, batch_size, ceil_div(max_seq_len, memory.page_size))
        inputs = GraphInputs(batch_size, memory, tables, position_axes(decoder))

        def set_inputs(trial: int) -> None:
            # Each trial puts another token in the last position, and so overwrites the one before.
            ids = np.random.default_rng(trial).integers(vocabulary, size=(num_rows, 1))
            inputs.update(torch.from_numpy(ids), length - 1, sequences, last_slots)
            if sequences.states is not None:
                # A step advances them, and both graphs must start from the same.
                sequences.states.pool.zero_slots(sequences.states.slots)

        def step() -> Tensor:
            # The first field is the logits, or the hidden states of a decoder without its head.
            return decode(inputs.tokens, inputs.position_ids, inputs.step)[0][:num_rows]

        try:
            return check_dependent_launch(step, set_inputs, memory.device)
        except torch.OutOfMemoryError as error:
            raise _CannotCheckNow(f"{memory.device} has too little memory to check it") from error


@contextmanager
def _trial_sequences() -> Iterator[Sequences]:
    """Give the pages back at once, even if a traceback keeps the sequences alive."""
    sequences = Sequences()
    try:
        yield sequences
    finally:
        sequences.clear()


def _fill_at_random(pool: PagePool, pages: list[int]) -> None:
    """A page that was never written may hold NaN. The user's random state is left alone."""
    generator = torch.Generator(pool.device).manual_seed(0)
    indices = torch.tensor(pages, device=pool.device)
    for layer in pool.layers:
        for cache in layer.tensors:
            shape = len(pages), *cache.shape[1:]
            noise = torch.randn(shape, generator=generator, device=pool.device).to(cache.dtype)
            # As bytes, since not every release of torch can index an FP8 tensor.
            cache.view(torch.uint8)[indices] = noise.view(torch.uint8)
