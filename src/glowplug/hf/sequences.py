"""Which KV pages each sequence of a batch holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glowplug.hf.pages import PagePool
from glowplug.hf.rollback import note_first_tokens

Counts = NDArray[np.int64]

_ADVICE = "call its reset(), or use a new one"


class Sequences:
    """The page tables of one batch, which has a row for each sequence.

    transformers pads all rows to the same number of positions, but only tokens take cache slots.
    Rows that are copies of one another share pages, and copy one before they write to it.

    Adding a token costs the same however long the rows are.

    Attributes:
        pool: Where the pages come from, or None while the batch is empty.
        lengths: The number of tokens in each row.
        num_positions: The length of every row, padding included.
        table_version: An object that is replaced whenever `page_table` changes.
        generated_from: While `generate` runs, the position at which its own tokens start.
        weights_version: That of the weights which have computed the keys.
    """

    pool: PagePool | None = None
    generated_from: int | None = None
    weights_version = 0
    # Whether a row has ever been copied. Unlike reference counts, it is the same on all ranks.
    _was_copied = False

    def __init__(self) -> None:
        self._reset(num_rows=0)

    def _reset(self, num_rows: int) -> None:
        self.num_positions = 0
        self.table_version = object()
        # It has columns to spare. Entries past a row's last page are 0.
        self._table = np.zeros((num_rows, 1), np.int32)
        # These two are replaced and never written to, so copies of the batch can share them.
        self.lengths: Counts = np.zeros(num_rows, np.int64)
        # The first columns of `mask`. All later positions hold tokens.
        self._mask_start: NDArray[np.bool_] = np.zeros((num_rows, 0), bool)

    @property
    def num_rows(self) -> int:
        return len(self.lengths)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """`[rows, positions]`, true where a position holds a token. Each use builds it anew."""
        mask = np.ones((self.num_rows, self.num_positions), bool)
        mask[:, : self._mask_start.shape[1]] = self._mask_start
        return mask

    @property
    def page_table(self) -> NDArray[np.int32]:
        """`[rows, pages of the longest row]`: each row's pages, then zeros. It is a view."""
        width = int(self._page_counts(self.lengths).max(initial=1))
        return self._table[:, :width]

    def check_weights_version(self, version: int) -> None:
        """Call this before each step. Raise if the batch holds keys that other weights computed."""
        if version == self.weights_version:
            return
        if self.num_positions > 0 and self.num_rows > 0:
            raise ValueError(
                f"the cache holds the keys of other weights, since the model has been reloaded or "
                f"another has filled it; {_ADVICE}"
            )
        self.weights_version = version

    def extend(self, pool: PagePool, new_mask: NDArray[np.bool_]) -> Counts:
        """Append positions to every row, and return the cache slots of the new tokens.

        new_mask: `[rows, new positions]`, true where a position holds a token.
        """
        num_rows, num_new = new_mask.shape
        if self.num_positions == 0 or self.num_rows == 0:
            self.clear()
            self._reset(num_rows)
            self.pool = pool
            note_first_tokens(self)
        if self.pool is not None and self.pool.is_closed:
            raise ValueError(f"the cache has lost its keys, since the model has slept; {_ADVICE}")
        if pool is not self.pool:
            raise ValueError("the cache was filled by another model, or before this one was moved")
        if num_rows != self.num_rows:
            raise ValueError(f"the cache holds {self.num_rows} rows, and the input has {num_rows}")

        new_lengths = self.lengths + new_mask.sum(1)
        rows, tokens = _ranges(self.lengths, new_lengths)
        mask_start = self._mask_start
        if not new_mask.all():
            mask_start = np.concatenate([self.mask, new_mask], 1)
        self._grow_rows(pool, new_lengths, mask_start, self.num_positions + num_new)
        columns, offsets = np.divmod(tokens, pool.page_size)
        return self._table[rows, columns].astype(np.int64) * pool.page_size + offsets

    def extend_by_one(self, pool: PagePool, num_rows: int) -> Counts:
        """`extend` by one token in each row. It is quicker if no row needs a page."""
        must_ask_ranks = self._was_copied and pool.ranks.size > 1
        if pool is self.pool and num_rows == self.num_rows and not must_ask_ranks:
            columns, offsets = np.divmod(self.lengths, pool.page_size)
            if np.count_nonzero(offsets) == num_rows:
                last_pages = self._table[np.arange(num_rows), columns].astype(np.int64)
                if not np.count_nonzero(pool.ref_counts(last_pages) > 1):
                    self.lengths = self.lengths + 1
                    self.num_positions += 1
                    return last_pages * pool.page_size + offsets
        return self.extend(pool, np.ones((num_rows, 1), bool))

    def _grow_rows(
        self, pool: PagePool, new_lengths: Counts, mask_start: NDArray[np.bool_], num_positions: int
    ) -> None:
        """Give each row pages of its own up to `new_lengths`, or raise and change nothing."""
        old_counts, new_counts = self._page_counts(self.lengths), self._page_counts(new_lengths)
        shared_rows = np.array(self._rows_that_write_to_a_shared_page(pool, new_lengths), np.int64)
        last_columns = old_counts[shared_rows] - 1
        shared_pages = self._table[shared_rows, last_columns]
        rows, columns = _ranges(old_counts, new_counts)
        num_copies = len(shared_rows)
        table, table_version = self._table, self.table_version

        if pool.ranks.size > 1:
            max_copies = self.num_rows if self._was_copied else 0
            pool.make_room_on_all_ranks(num_copies + len(rows), at_most=max_copies + len(rows))
        if num_copies + len(rows) > 0:
            table_version = object()
            width = int(new_counts.max())
            table = np.pad(table, [(0, 0), (0, width)]) if width > table.shape[1] else table.copy()
            # All pages are taken at once, so there are none to give back if the pool has too few.
            fresh_pages = pool.allocate(num_copies + len(rows))
            try:
                table[shared_rows, last_columns] = fresh_pages[:num_copies]
                table[rows, columns] = fresh_pages[num_copies:]
                for shared_page, own_page in zip(shared_pages, fresh_pages, strict=False):
                    pool.copy_page(int(shared_page), int(own_page))
            except BaseException:
                pool.release(fresh_pages)
                raise

        # Python handles Ctrl-C only at a call or in a loop, so these change together.
        self._table, self.table_version = table, table_version
        self.lengths, self._mask_start, self.num_positions = new_lengths, mask_start, num_positions
        if num_copies > 0:
            pool.release(shared_pages)

    def _rows_that_write_to_a_shared_page(self, pool: PagePool, new_lengths: Counts) -> list[int]:
        """Return the rows that need their own copy of their last page."""
        columns, offsets = np.divmod(self.lengths, pool.page_size)
        writers = np.flatnonzero((new_lengths > self.lengths) & (offsets != 0))
        pages = self._table[writers, columns[writers]]
        ref_counts = pool.ref_counts(pages)
        rows = []
        holders_left: dict[int, int] = {}
        for index in np.flatnonzero(ref_counts > 1):
            page = int(pages[index])
            # Once all others have their copies, the last holder may write to the original.
            if holders_left.setdefault(page, int(ref_counts[index])) > 1:
                holders_left[page] -= 1
                rows.append(int(writers[index]))
        return rows

    def select(self, rows: Sequence[int]) -> None:
        """Keep only `rows`, in that order. A row may be named more than once."""
        if self.pool is None:
            return
        chosen = np.array(rows, np.int64)
        self._was_copied |= len(set(chosen.tolist())) < len(chosen)
        old_pages = self._held_pages()
        self._table = self._table[chosen]
        self._mask_start = self._mask_start[chosen]
        self.lengths = self.lengths[chosen]
        self.table_version = object()
        # Retain first, so that a page that stays in use is never free.
        self.pool.retain(self._held_pages())
        self.pool.release(old_pages)

    def truncate(self, num_positions: int) -> None:
        """Keep only the first `num_positions` of every row."""
        if self.pool is None or num_positions >= self.num_positions:
            return
        old_counts = self._page_counts(self.lengths)
        if num_positions >= self._mask_start.shape[1]:
            self.lengths = self.lengths - (self.num_positions - num_positions)
        else:
            self._mask_start = self._mask_start[:, :num_positions]
            self.lengths = self._mask_start.sum(1)
        self.num_positions = num_positions

        rows, columns = _ranges(self._page_counts(self.lengths), old_counts)
        if len(rows) > 0:
            self.pool.release(self._table[rows, columns])
            self._table[rows, columns] = 0
            self.table_version = object()

    def clear(self) -> None:
        self.select([])
        self.pool = None
        self._reset(num_rows=0)

    def _page_counts(self, lengths: Counts) -> Counts:
        page_size = 1 if self.pool is None else self.pool.page_size
        return (lengths + (page_size - 1)) // page_size

    def _held_pages(self) -> NDArray[np.int32]:
        """Return the pages of all rows. One that several rows share is there once for each."""
        columns = np.arange(self._table.shape[1])
        return self._table[columns < self._page_counts(self.lengths)[:, None]]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sequences":
        """Return a batch that shares this one's pages."""
        duplicate = Sequences()
        if self.pool is not None:
            self.pool.retain(self._held_pages())
            self._was_copied = duplicate._was_copied = True
            duplicate._table = self._table.copy()
            duplicate._mask_start = self._mask_start
            duplicate.lengths = self.lengths
            duplicate.num_positions = self.num_positions
            duplicate.weights_version = self.weights_version
            duplicate.pool = self.pool
        return duplicate

    def __del__(self) -> None:
        # At the interpreter's exit, this module's globals may be gone already.
        if self.pool is not None and np is not None:
            self.pool.release(self._held_pages())


def _ranges(starts: Counts, ends: Counts) -> tuple[Counts, Counts]:
    """Return the row and the value of every integer in each row's `range(start, end)`."""
    sizes = ends - starts
    rows = np.arange(len(sizes)).repeat(sizes)
    first_indices = sizes.cumsum() - sizes
    return rows, np.arange(len(rows)) + (starts - first_indices)[rows]
