"""The sequences of one batch: their lengths, and the pages and states that they hold."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glowplug.hf.cache_memory import CacheMemory
from glowplug.hf.drafts import DraftTokens
from glowplug.hf.page_table import Counts, Growth, PageTable, ranges
from glowplug.hf.pages import Pool
from glowplug.hf.rollback import note_first_tokens
from glowplug.hf.state_table import StateTable
from glowplug.hf.transfers import upload

_ADVICE = "call its reset(), or use a new one"
# Pools, each with an entry for each reference that a batch has to it.
_References = list[tuple[Pool, NDArray[np.integer]]]


class Sequences:
    """What one batch holds of a decoder's `CacheMemory`. It has a row for each sequence.

    transformers pads all rows to the same number of positions, but only tokens take cache slots.
    Rows that are copies of one another share pages and states, and copy one before they write to
    it.

    Adding a token costs the same however long the rows are.

    A reference is taken before a table names its page, and dropped after none does. So wherever
    Ctrl-C strikes, no page that another batch holds becomes free.

    Attributes:
        memory: Where the pages and states come from, or None while the batch is empty.
        tables: A page table for each of the memory's page pools.
        states: The rows' recurrent states, if the decoder has any.
        lengths: The number of tokens in each row.
        num_positions: The length of every row, padding included.
        generated_from: While `generate` runs, the position at which its own tokens start.
        draft_start: While speculation runs on a single row with recurrent states, the position from
            which it may crop tokens.
        is_private: `generate` has made the batch, will drop it, and cuts it back no further than to
            the start of its last step. Pages that have left a window are then freed.
        weights_version: That of the weights which have computed the keys.
    """

    memory: CacheMemory | None = None
    generated_from: int | None = None
    draft_start: int | None = None
    is_private = False
    weights_version = 0
    # Whether a row has ever been copied. Unlike reference counts, it is the same on all ranks.
    _was_copied = False

    def __init__(self) -> None:
        self._reset(num_rows=0)

    def _reset(self, num_rows: int) -> None:
        self.num_positions = 0
        # All of these are replaced and never written to, so copies of the batch can share them.
        self.tables: list[PageTable] = []
        self.states: StateTable | None = None
        self.lengths: Counts = np.zeros(num_rows, np.int64)
        # The first columns of `mask`. All later positions hold tokens.
        self._mask_start: NDArray[np.bool_] = np.zeros((num_rows, 0), bool)
        # A step has been taken back, but what it had overwritten or freed is lost.
        self._is_spoiled = False
        # The last step had several tokens, so the next may find many pages behind the windows.
        self._was_prefill = False

    @property
    def num_rows(self) -> int:
        return len(self.lengths)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """`[rows, positions]`, true where a position holds a token. Each use builds it anew."""
        mask = np.ones((self.num_rows, self.num_positions), bool)
        mask[:, : self._mask_start.shape[1]] = self._mask_start
        return mask

    def check_can_extend(self, weights_version: int) -> None:
        """Call this before each step. Raise if the batch holds what the step must not build on."""
        if self._is_spoiled:
            raise ValueError(
                f"the cache has lost its recurrent states, since a step failed after it had "
                f"overwritten them; {_ADVICE}"
            )
        if weights_version == self.weights_version:
            return
        if self.num_positions > 0 and self.num_rows > 0:
            raise ValueError(
                f"the cache holds the keys of other weights, since the model has been reloaded or "
                f"another has filled it; {_ADVICE}"
            )
        self.weights_version = weights_version

    def extend(self, memory: CacheMemory, new_mask: NDArray[np.bool_]) -> list[Counts]:
        """Append positions to every row, and return the new tokens' cache slots in each pool.

        new_mask: `[rows, new positions]`, true where a position holds a token.
        """
        num_rows, num_new = new_mask.shape
        if self.num_positions == 0 or self.num_rows == 0:
            self._begin(memory, num_rows)
        if self.memory is not None and self.memory.is_closed:
            raise ValueError(f"the cache has lost its keys, since the model has slept; {_ADVICE}")
        if memory is not self.memory:
            raise ValueError("the cache was filled by another model, or before this one was moved")
        if num_rows != self.num_rows:
            raise ValueError(f"the cache holds {self.num_rows} rows, and the input has {num_rows}")

        new_lengths = self.lengths + new_mask.sum(1)
        rows, tokens = ranges(self.lengths, new_lengths)
        mask_start = self._mask_start
        if not new_mask.all():
            mask_start = np.concatenate([self.mask, new_mask], 1)
        if self.is_private:
            self._free_pages_behind_windows(new_lengths)
        self._own_states()
        self._grow_rows(new_lengths, mask_start, self.num_positions + num_new)
        self._was_prefill = num_new > 1
        columns, offsets = np.divmod(tokens, memory.page_size)
        return [table.slots(rows, columns, offsets) for table in self.tables]

    def extend_by_one(self, memory: CacheMemory, num_rows: int) -> list[Counts]:
        """`extend` by one token in each row. It is quicker if no row needs a page."""
        if memory is self.memory and num_rows == self.num_rows and not self._was_prefill:
            columns, offsets = np.divmod(self.lengths, memory.page_size)
            rows = np.arange(num_rows)
            has_room = np.count_nonzero(offsets) == num_rows
            if has_room and not (self._was_copied and self._may_share(rows, columns)):
                self._own_states()
                slots = [table.slots(rows, columns, offsets) for table in self.tables]
                self.lengths, self.num_positions = self.lengths + 1, self.num_positions + 1
                return slots
        return self.extend(memory, np.ones((num_rows, 1), bool))

    def _may_share(self, rows: Counts, columns: Counts) -> bool:
        """Whether one of these pages has other holders, or on a split model may have."""
        for table in self.tables:
            pool, pages = table.pool, table.entries[rows, columns]
            if pool.ranks.size > 1 or np.count_nonzero(pool.ref_counts(pages) > 1):
                return True
        return False

    def _begin(self, memory: CacheMemory, num_rows: int) -> None:
        self.clear()
        self._reset(num_rows)
        self.memory = memory
        self.tables = [PageTable.empty(pool, num_rows) for pool in memory.pools]
        if memory.states is not None:
            self.states = StateTable.empty(memory.states)
        note_first_tokens(self)

    def _free_pages_behind_windows(self, new_lengths: Counts) -> None:
        for index, table in enumerate(self.tables):
            slid, pages = table.slid(self.lengths, new_lengths)
            if slid is not table:
                self.tables = [*self.tables[:index], slid, *self.tables[index + 1 :]]
                table.pool.release(pages)

    def _own_states(self) -> None:
        if self.states is not None:
            self.states, shared_slots = self.states.writable(self.num_rows)
            if len(shared_slots) > 0:
                self.states.pool.release(shared_slots)

    def _grow_rows(
        self, new_lengths: Counts, mask_start: NDArray[np.bool_], num_positions: int
    ) -> None:
        """Give each row pages of its own up to `new_lengths`, or raise and change nothing."""
        growths: list[Growth] = []
        try:
            for table in self.tables:
                growths.append(table.grown(self.lengths, new_lengths, self._was_copied))
            tables = [growth.table for growth in growths]
        except BaseException:
            for growth in growths:
                growth.table.pool.release(growth.taken)
            raise

        # Python handles Ctrl-C only at a call or in a loop, so these change together.
        self.tables = tables
        self.lengths, self._mask_start, self.num_positions = new_lengths, mask_start, num_positions
        for growth in growths:
            if len(growth.replaced) > 0:
                growth.table.pool.release(growth.replaced)

    def hold_back_drafts(self, num_new: int) -> DraftTokens | None:
        """Call this after `extend` has added `num_new` tokens. The result is for the `Step`."""
        if self.states is None or self.draft_start is None:
            return None
        at_most = self.num_positions - self.draft_start
        drafts = DraftTokens(self.states.drafts, num_new, at_most, self.states.pool.device)
        self.states = self.states.with_drafts(drafts)
        return drafts

    def end_speculation(self, *, has_failed: bool = False) -> None:
        """Bring the recurrent states up to the last token, or after a failure give them up."""
        self.draft_start = None
        if self.states is None or (drafts := self.states.drafts) is None:
            return
        was_spoiled, self._is_spoiled = self._is_spoiled, True
        self.states = self.states.with_drafts(None)
        if not has_failed and not was_spoiled:
            self._own_states()
            drafts.accept(upload(self.states.slots.astype(np.int32), self.states.pool.device))
            self._is_spoiled = False

    def select(self, rows: Sequence[int]) -> None:
        """Keep only `rows`, in that order. A row may be named more than once."""
        if self.memory is None:
            return
        self.end_speculation()
        chosen = np.array(rows, np.int64)
        has_repeats = len(set(chosen.tolist())) < len(chosen)
        self._was_copied |= has_repeats
        tables = [table.selected(chosen) for table in self.tables]
        states = None if self.states is None else self.states.selected(chosen, has_repeats)
        lengths, mask_start = self.lengths[chosen], self._mask_start[chosen]
        held_before = _references(self.tables, self.lengths, self.states)
        _retain(_references(tables, lengths, states))
        self.tables, self.states = tables, states
        self.lengths, self._mask_start = lengths, mask_start
        _release(held_before)

    def truncate(self, num_positions: int) -> None:
        """Keep only the first `num_positions` of every row, or raise and change nothing."""
        if self.memory is None:
            return
        if num_positions == 0:
            self.clear()
        elif num_positions < self.num_positions:
            if not self._has_pages_for(num_positions):
                raise ValueError(
                    f"the cache cannot be cropped to {num_positions} positions, since generate has "
                    "freed the pages behind its sliding window; pass generate a cache, to keep them"
                )
            self._drop_drafts(int((self.lengths - self._lengths_at(num_positions)).max(initial=0)))
            self._shorten(num_positions)
        if self.draft_start is not None:
            # Speculation crops once in each round, and what it leaves is final.
            self.draft_start = self.num_positions

    def _drop_drafts(self, count: int) -> None:
        if self.states is None:
            return
        drafts = self.states.drafts
        if drafts is None or count > drafts.count:
            raise ValueError(
                "the cache of a model with recurrent layers cannot be cropped, since their states "
                "hold only the last position; deep-copy the cache where you may want to go back"
            )
        self.states = self.states.with_drafts(drafts.without_last(count))

    def take_back(self, num_positions: int, *, has_run: bool = True) -> None:
        """Undo the steps since the batch had `num_positions`. This never raises.

        If they have overwritten recurrent states that were not saved, the next step raises.

        has_run: False if no layer has run since, so that the states are still those from then.
        """
        if self.memory is None:
            return
        if num_positions == 0:
            self.clear()
            return
        if self.states is not None and self.states.saved_at == num_positions:
            self._replace_states(self.states.restored())
            self._is_spoiled = False
        elif self.states is not None and has_run and num_positions < self.num_positions:
            self._is_spoiled = True
        if num_positions < self.num_positions:
            self._is_spoiled |= not self._has_pages_for(num_positions)
            self._shorten(num_positions)

    def _lengths_at(self, num_positions: int) -> Counts:
        if num_positions >= self._mask_start.shape[1]:
            return self.lengths - (self.num_positions - num_positions)
        lengths: Counts = self._mask_start[:, :num_positions].sum(1)
        return lengths

    def _has_pages_for(self, num_positions: int) -> bool:
        lengths = self._lengths_at(num_positions)
        return all(table.can_go_on_from(lengths) for table in self.tables)

    def _shorten(self, num_positions: int) -> None:
        lengths, mask_start = self._lengths_at(num_positions), self._mask_start[:, :num_positions]
        shortened = [table.shortened(self.lengths, lengths) for table in self.tables]
        self.tables = [table for table, _ in shortened]
        self.lengths, self._mask_start, self.num_positions = lengths, mask_start, num_positions
        for table, pages in shortened:
            table.pool.release(pages)

    def save_states(self) -> None:
        """Keep the present recurrent states for `take_back`, until `drop_saved_states`."""
        if self.states is not None and self.num_positions > 0 and not self._is_spoiled:
            self._replace_states(self.states.with_saved(self.num_positions))

    def drop_saved_states(self) -> None:
        if self.states is not None and self.states.saved_at is not None:
            self._replace_states(self.states.without_saved())

    def _replace_states(self, states: StateTable) -> None:
        assert self.states is not None
        old_slots = self.states.held_slots()
        states.pool.retain(states.held_slots())
        self.states = states
        states.pool.release(old_slots)

    def clear(self) -> None:
        held = _references(self.tables, self.lengths, self.states)
        self._reset(num_rows=0)
        self.memory = None
        _release(held)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sequences":
        """Return a batch that shares this one's pages and states."""
        duplicate = Sequences()
        if self.memory is not None:
            self._was_copied = True
            states = None
            if self.states is not None:
                self.states = self.states.shared()
                states = self.states.without_saved()
            _retain(_references(self.tables, self.lengths, states))
            vars(duplicate).update(vars(self), states=states, generated_from=None, is_private=False)
        return duplicate

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At the interpreter's exit, the globals of any module may be gone already.
        if self.memory is not None and not is_exiting():
            self.clear()


def _references(tables: list[PageTable], lengths: Counts, states: StateTable | None) -> _References:
    references: _References = [(table.pool, table.held_pages(lengths)) for table in tables]
    if states is not None:
        references.append((states.pool, states.held_slots()))
    return references


def _retain(references: _References) -> None:
    for pool, entries in references:
        pool.retain(entries)


def _release(references: _References) -> None:
    for pool, entries in references:
        pool.release(entries)
