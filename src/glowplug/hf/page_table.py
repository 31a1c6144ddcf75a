"""Which pages of one pool each sequence of a batch holds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glowplug.hf.pages import BLANK_PAGE, PagePool
from glowplug.models.memory import pages_in_window

Counts = NDArray[np.int64]
_NO_PAGES = np.zeros(0, np.int32)


class Growth(NamedTuple):
    """A table with more pages, which is not yet in use.

    Attributes:
        taken: The pages to release if it never will be.
        replaced: The pages to release once it is: shared ones, of which it has copies.
    """

    table: "PageTable"
    taken: Counts
    replaced: NDArray[np.int32]


class PageTable:
    """A row of pages for each sequence. `Sequences` knows the rows' lengths, and passes them in.

    A row holds the pages from its first column up to its length. A table is never written to: each
    change makes a new one. So the same object means the same entries, and batches can share it.

    Attributes:
        entries: `[rows, columns]`, with columns to spare. Where a row holds no page, it has 0.
        first_columns: For each row, the number of pages that it has freed behind its window.
    """

    def __init__(self, pool: PagePool, entries: NDArray[np.int32], first_columns: Counts) -> None:
        self.pool = pool
        self.entries = entries
        self.first_columns = first_columns

    @classmethod
    def empty(cls, pool: PagePool, num_rows: int) -> "PageTable":
        return cls(pool, np.zeros((num_rows, 1), np.int32), np.zeros(num_rows, np.int64))

    def page_counts(self, lengths: Counts) -> Counts:
        """Return the number of columns that each row reaches."""
        return (lengths + (self.pool.page_size - 1)) // self.pool.page_size

    def in_use(self, lengths: Counts) -> NDArray[np.int32]:
        """Return the entries as far as the longest row reaches. It is a view."""
        return self.entries[:, : int(self.page_counts(lengths).max(initial=1))]

    def held_pages(self, lengths: Counts) -> NDArray[np.int32]:
        """Return the pages of all rows. One that several rows share is there once for each."""
        return self.entries[ranges(self.first_columns, self.page_counts(lengths))]

    def slots(self, rows: Counts, columns: Counts, offsets: Counts) -> Counts:
        return self.entries[rows, columns].astype(np.int64) * self.pool.page_size + offsets

    def selected(self, rows: Counts) -> "PageTable":
        return PageTable(self.pool, self.entries[rows], self.first_columns[rows])

    def grown(self, lengths: Counts, new_lengths: Counts, was_copied: bool) -> Growth:
        """Take pages so that each row can write up to `new_lengths`, or raise and take none.

        was_copied: Whether the rows may share pages. It is the same on all ranks.
        """
        pool = self.pool
        old_counts, new_counts = self.page_counts(lengths), self.page_counts(new_lengths)
        writers = np.flatnonzero((new_lengths > lengths) & (lengths % pool.page_size != 0))
        shared_rows = writers[pool.must_be_copied(self.entries[writers, old_counts[writers] - 1])]
        last_columns = old_counts[shared_rows] - 1
        shared_pages = self.entries[shared_rows, last_columns]
        rows, columns = ranges(old_counts, new_counts)
        num_copies = len(shared_rows)

        if pool.ranks.size > 1:
            max_copies = len(lengths) if was_copied else 0
            pool.make_room_on_all_ranks(num_copies + len(rows), at_most=max_copies + len(rows))
        if num_copies + len(rows) == 0:
            return Growth(self, rows, shared_pages)

        width = int(new_counts.max())
        if width > self.entries.shape[1]:
            entries = np.pad(self.entries, [(0, 0), (0, width)])
        else:
            entries = self.entries.copy()
        # All pages are taken at once, so there are none to give back if the pool has too few.
        taken = pool.allocate(num_copies + len(rows))
        try:
            entries[shared_rows, last_columns] = taken[:num_copies]
            entries[rows, columns] = taken[num_copies:]
            for shared_page, own_page in zip(shared_pages, taken, strict=False):
                pool.copy_page(int(shared_page), int(own_page))
            return Growth(PageTable(pool, entries, self.first_columns), taken, shared_pages)
        except BaseException:
            pool.release(taken)
            raise

    def shortened(
        self, lengths: Counts, new_lengths: Counts
    ) -> tuple["PageTable", NDArray[np.int32]]:
        """Return a table without the pages past `new_lengths`, and those pages, to release."""
        new_counts = self.page_counts(new_lengths)
        first_columns = np.minimum(self.first_columns, new_counts)
        starts = np.maximum(self.first_columns, new_counts)
        return self._without(ranges(starts, self.page_counts(lengths)), first_columns)

    def slid(self, lengths: Counts, new_lengths: Counts) -> tuple["PageTable", NDArray[np.int32]]:
        """Return a table without the pages that no new token sees, and those pages, to release.

        A row keeps as many pages as its window can span. So in decode it frees one only when it
        takes one, and other steps leave the table alone.
        """
        if self.pool.window is None:
            return self, _NO_PAGES
        num_kept = pages_in_window(self.pool.window, self.pool.page_size)
        first_kept = np.minimum(
            self.page_counts(new_lengths) - num_kept, self._first_seen_columns(lengths)
        )
        first_columns = np.maximum(self.first_columns, first_kept)
        return self._without(ranges(self.first_columns, first_columns), first_columns)

    def can_go_on_from(self, lengths: Counts) -> bool:
        """Whether rows of these lengths would still hold all that their next tokens see."""
        return bool((self.first_columns <= self._first_seen_columns(lengths)).all())

    def _first_seen_columns(self, lengths: Counts) -> Counts:
        """Return the column of the oldest key that each row's next token attends to."""
        if self.pool.window is None:
            return np.zeros_like(lengths)
        return np.maximum(lengths + 1 - self.pool.window, 0) // self.pool.page_size

    def _without(
        self, places: tuple[Counts, Counts], first_columns: Counts
    ) -> tuple["PageTable", NDArray[np.int32]]:
        pages = self.entries[places]
        if len(pages) == 0 and np.array_equal(first_columns, self.first_columns):
            return self, pages
        entries = self.entries.copy()
        entries[places] = BLANK_PAGE
        return PageTable(self.pool, entries, first_columns), pages


def ranges(starts: Counts, ends: Counts) -> tuple[Counts, Counts]:
    """Return the row and the value of every integer in each row's `range(start, end)`."""
    sizes = ends - starts
    rows = np.arange(len(sizes)).repeat(sizes)
    first_indices = sizes.cumsum() - sizes
    return rows, np.arange(len(rows)) + (starts - first_indices)[rows]
