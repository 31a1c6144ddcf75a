"""Which KV pages each sequence of a batch holds."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glowplug._util.integers import ceil_div
from glowplug.hf.pages import PagePool


class Sequences:
    """The page tables of one batch, which has a row for each sequence.

    transformers pads all rows to the same number of positions, but only tokens take cache slots.
    Rows that are copies of one another share pages, and copy one before they write to it.

    Attributes:
        pool: Where the pages come from, or None while the batch is empty.
        tables: The pages of each row, in order.
        mask: `[rows, positions]`, true where a position holds a token.
        lengths: The number of tokens in each row.
    """

    pool: PagePool | None = None

    def __init__(self) -> None:
        self.tables: list[list[int]] = []
        # Both arrays are replaced and never written to, so copies of the batch can share them.
        self.mask: NDArray[np.bool_] = np.zeros((0, 0), bool)
        self.lengths: NDArray[np.int64] = np.zeros(0, np.int64)

    @property
    def num_positions(self) -> int:
        """The length of every row, padding included."""
        return self.mask.shape[1]

    def extend(self, pool: PagePool, new_mask: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Append positions to every row, and return the cache slots of the new tokens.

        new_mask: `[rows, new positions]`, true where a position holds a token.
        """
        num_rows = len(new_mask)
        if self.mask.size == 0:
            self._start(pool, num_rows)
        if pool is not self.pool:
            raise ValueError("the cache was filled by another model, or before this one was moved")
        if num_rows != len(self.tables):
            raise ValueError(
                f"the cache holds {len(self.tables)} rows, and the input has {num_rows}"
            )

        page_size = pool.page_size
        new_lengths = self.lengths + new_mask.sum(1)
        rows = list(zip(self.tables, self.lengths.tolist(), new_lengths.tolist(), strict=True))
        tables_to_unshare = _tables_that_write_to_a_shared_page(pool, rows)
        missing_counts = [ceil_div(end, page_size) - len(table) for table, _, end in rows]
        # All pages are taken at once, so nothing has changed if the pool has too few.
        fresh_pages = iter(pool.allocate(len(tables_to_unshare) + sum(missing_counts)))

        for table in tables_to_unshare:
            shared_page = table[-1]
            table[-1] = next(fresh_pages)
            pool.copy_page(shared_page, table[-1])
            pool.release([shared_page])

        slots = []
        for (table, start, end), missing_count in zip(rows, missing_counts, strict=True):
            for _ in range(missing_count):
                table.append(next(fresh_pages))
            # Only the end of the table is converted, which keeps a long sequence's step cheap.
            first_page = start // page_size
            pages = np.array(table[first_page:], np.int64)
            tokens = np.arange(start, end)
            slots.append(pages[tokens // page_size - first_page] * page_size + tokens % page_size)

        self.mask = np.concatenate([self.mask, new_mask], 1)
        self.lengths = new_lengths
        return np.concatenate(slots)

    def _start(self, pool: PagePool, num_rows: int) -> None:
        self.clear()
        self.pool = pool
        self.tables = [[] for _ in range(num_rows)]
        self.mask = np.zeros((num_rows, 0), bool)
        self.lengths = np.zeros(num_rows, np.int64)

    def select(self, rows: Sequence[int]) -> None:
        """Keep only `rows`, in that order. A row may be named more than once."""
        if self.pool is None:
            return
        old_tables = self.tables
        self.tables = [list(old_tables[row]) for row in rows]
        # Retain first, so that a page that stays in use is never freed.
        self.pool.retain(chain.from_iterable(self.tables))
        self.pool.release(chain.from_iterable(old_tables))
        self.mask = self.mask[list(rows)]
        self.lengths = self.lengths[list(rows)]

    def truncate(self, num_positions: int) -> None:
        """Keep only the first `num_positions` of every row."""
        if self.pool is None:
            return
        self.mask = self.mask[:, :num_positions]
        self.lengths = self.mask.sum(1)
        for table, length in zip(self.tables, self.lengths.tolist(), strict=True):
            num_pages = ceil_div(length, self.pool.page_size)
            self.pool.release(table[num_pages:])
            del table[num_pages:]

    def clear(self) -> None:
        self.select([])
        self.pool = None
        self.mask = np.zeros((0, 0), bool)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sequences":
        """Return a batch that shares this one's pages."""
        duplicate = Sequences()
        if self.pool is not None:
            duplicate.pool = self.pool
            duplicate.mask = self.mask
            duplicate.lengths = self.lengths
            duplicate.tables = [list(table) for table in self.tables]
            self.pool.retain(chain.from_iterable(self.tables))
        return duplicate

    def __del__(self) -> None:
        if self.pool is not None:
            for table in self.tables:
                self.pool.release(table)


def _tables_that_write_to_a_shared_page(
    pool: PagePool, rows: list[tuple[list[int], int, int]]
) -> list[list[int]]:
    """Return the tables that need their own copy of their last page.

    rows: for each row, its table and its length before and after the step.
    """
    tables = []
    copies_planned: dict[int, int] = {}
    for table, start, end in rows:
        appends_to_last_page = end > start and start % pool.page_size != 0
        if not appends_to_last_page:
            continue
        page = table[-1]
        num_copies = copies_planned.get(page, 0)
        # Once all others have their copies, the last holder may write to the original.
        if pool.ref_count(page) - num_copies > 1:
            copies_planned[page] = num_copies + 1
            tables.append(table)
    return tables
