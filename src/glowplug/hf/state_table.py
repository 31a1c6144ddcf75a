"""Which slot of recurrent states each sequence of a batch holds."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from glowplug.hf.drafts import DraftTokens
from glowplug.hf.pages import StatePool

Slots = NDArray[np.int64]
_NO_SLOTS: Slots = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class StateTable:
    """A slot for each row. Like a `PageTable`, it is replaced and never written to.

    A step overwrites the states, so a row that shares its slot first gets a copy. That is also how
    states are saved: the table keeps one more reference to them.

    Attributes:
        slots: Empty until the batch's first step.
        may_be_shared: Whether a slot may have other holders. It is the same on all ranks.
        drafts: The last tokens, if speculation keeps them out of the states.
        saved: The table that a failed call goes back to.
        saved_at: The number of positions that the batch had then.
    """

    pool: StatePool
    slots: Slots
    may_be_shared: bool = False
    drafts: DraftTokens | None = None
    saved: "StateTable | None" = None
    saved_at: int | None = None

    @classmethod
    def empty(cls, pool: StatePool) -> "StateTable":
        return cls(pool, _NO_SLOTS)

    def held_slots(self) -> Slots:
        """Return each slot once for each reference that the table has to it."""
        return self.slots if self.saved is None else np.concatenate([self.slots, self.saved.slots])

    def writable(self, num_rows: int) -> tuple["StateTable", Slots]:
        """Give each row a slot of its own, or raise and take none.

        Returns the new table, and the shared slots to release once it is in use.
        """
        pool, is_new = self.pool, len(self.slots) == 0
        if not is_new and not self.may_be_shared:
            return self, _NO_SLOTS
        rows = [] if is_new else pool.must_be_copied(self.slots)
        count = num_rows if is_new else len(rows)
        if pool.ranks.size > 1:
            pool.make_room_on_all_ranks(count, at_most=num_rows)
        taken = pool.allocate(count)
        try:
            if is_new:
                pool.zero_slots(taken)
                return StateTable(pool, taken), _NO_SLOTS
            slots, shared = self.slots.copy(), self.slots[rows]
            slots[rows] = taken
            if rows:
                pool.copy_slots(shared, taken)
            return replace(self, slots=slots, may_be_shared=False), shared
        except BaseException:
            pool.release(taken)
            raise

    def selected(self, rows: NDArray[np.int64], has_repeats: bool) -> "StateTable":
        if len(self.slots) == 0:
            return self
        return replace(
            self,
            slots=self.slots[rows],
            may_be_shared=self.may_be_shared or has_repeats,
            saved=None if self.saved is None else self.saved.selected(rows, has_repeats),
        )

    def with_saved(self, num_positions: int) -> "StateTable":
        present = self.without_saved().shared()
        return replace(present, saved=present, saved_at=num_positions)

    def restored(self) -> "StateTable":
        assert self.saved is not None
        return replace(self.saved, saved=self.saved, saved_at=self.saved_at)

    def without_saved(self) -> "StateTable":
        return replace(self, saved=None, saved_at=None)

    def shared(self) -> "StateTable":
        return replace(self, may_be_shared=True)

    def with_drafts(self, drafts: DraftTokens | None) -> "StateTable":
        return replace(self, drafts=drafts)
