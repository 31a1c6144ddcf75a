"""Random operations on batches of sequences, against plain lists of what each row should hold."""

import copy
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import glowplug as gp
from glowplug.ops.delta_net import DeltaNetSpec

pytest.importorskip("transformers")
pages = pytest.importorskip("glowplug.hf.pages")
rollback = pytest.importorskip("glowplug.hf.rollback")
CacheMemory = pytest.importorskip("glowplug.hf.cache_memory").CacheMemory
Sequences = pytest.importorskip("glowplug.hf.sequences").Sequences

PAGE_SIZE = 4
WINDOWS = None, 9, 1, 4
ATTENTION = [
    gp.AttentionSpec(1, 1, 1, page_size=PAGE_SIZE, window=window, dtype="float32")
    for window in WINDOWS
]
RECURRENT = DeltaNetSpec(1, 1, 1, 1, dtype=torch.float32)


@dataclass(eq=False)
class Batch:
    """`rows` has a number for each token, and 0 for padding. A row's state is its sum."""

    sequences: object
    rows: list


class Failure(Exception):
    pass


class Simulation:
    def __init__(self, seed, has_states, cache_tokens):
        self.random = random.Random(seed)
        specs = [*ATTENTION, *[RECURRENT] * has_states]
        self.memory = CacheMemory(specs, torch.device("cpu"), cache_tokens)
        for pool in self.memory.all_pools:
            pool.reserve(1)
        self.batches = []
        self.last_number = 0
        self.seen = Counter()

    def act(self):
        if not self.batches:
            self.begin(None)
        batch = self.random.choice(self.batches)
        actions = [self.step, self.step, self.decode, self.decode, self.fail, self.begin]
        if batch.rows[0]:
            actions += [self.select, self.crop, self.duplicate, self.batches.remove]
        try:
            self.random.choice(actions)(batch)
        except pages.OutOfPagesError:
            self.seen["out of pages"] += 1
            batch.sequences.take_back(len(batch.rows[0]))

    def begin(self, _):
        self.batches.append(Batch(Sequences(), [[] for _ in range(self.random.randint(1, 3))]))
        self.batches[-1].sequences.is_private = self.random.random() < 0.7

    def step(self, batch):
        count = self.random.randint(1, 12)
        mask = np.array([[self.random.random() < 0.8 for _ in range(count)] for _ in batch.rows])
        self.write(batch, mask, batch.sequences.extend(self.memory, mask))

    def decode(self, batch):
        for _ in range(self.random.randint(1, 6)):
            slots = batch.sequences.extend_by_one(self.memory, len(batch.rows))
            self.write(batch, np.ones((len(batch.rows), 1), bool), slots)

    def write(self, batch, mask, slots):
        values = (self.last_number + 1 + np.arange(mask.size).reshape(mask.shape)) * mask
        self.last_number += mask.size
        for pool, pool_slots in zip(self.memory.pools, slots, strict=True):
            pool.layers[0].k.view(-1)[pool_slots] = torch.tensor(values[mask]).float()
        if self.memory.states is not None:
            state = self.memory.states.layers[0].tensors[1].view(-1)
            state[batch.sequences.states.slots] += torch.tensor(values.sum(1)).float()
        batch.rows = [row + more for row, more in zip(batch.rows, values.tolist(), strict=True)]

    def fail(self, batch):
        rows = batch.rows
        with suppress(Failure), rollback.pages_returned_on_error([batch.sequences]):
            self.step(batch)
            batch.rows = rows
            raise Failure

    def select(self, batch):
        chosen = self.random.choices(range(len(batch.rows)), k=self.random.randint(1, 4))
        batch.sequences.select(chosen)
        batch.rows = [batch.rows[row] for row in chosen]

    def crop(self, batch):
        count = self.random.randrange(len(batch.rows[0]))
        can_crop = self.memory.states is None or count == 0
        has_freed = any(table.first_columns.any() for table in batch.sequences.tables)
        try:
            batch.sequences.truncate(count)
        except ValueError:
            assert has_freed or not can_crop
            self.seen["refused"] += 1
        else:
            assert can_crop
            batch.rows = [row[:count] for row in batch.rows]

    def duplicate(self, batch):
        self.batches.append(copy.deepcopy(batch))

    def check(self):
        holders = {pool: Counter() for pool in self.memory.all_pools}
        for batch in self.batches:
            sequences = batch.sequences
            assert sequences.num_positions == len(batch.rows[0])
            if sequences.num_positions == 0:
                continue
            sequences.check_can_extend(weights_version=0)
            tokens = [[value for value in row if value] for row in batch.rows]
            assert sequences.lengths.tolist() == list(map(len, tokens))
            for table in sequences.tables:
                holders[table.pool] += self.check_pages(table, tokens)
            if self.memory.states is not None:
                state = self.memory.states.layers[0].tensors[1].view(-1)
                assert state[sequences.states.slots].tolist() == list(map(sum, tokens))
                holders[self.memory.states].update(sequences.states.slots.tolist())
        for pool, counts in holders.items():
            assert pool.used == len(counts) <= pool.capacity
            assert {entry: pool.ref_counts(entry) for entry in counts} == counts

    def check_pages(self, table, tokens):
        """Check that each row has all that its next token sees, and return the pages it holds."""
        keys, window = table.pool.layers[0].k[..., 0, 0].numpy(), table.pool.window
        held = Counter()
        for entries, first, row in zip(table.entries, table.first_columns, tokens, strict=True):
            num_freed = first * PAGE_SIZE
            assert num_freed <= (0 if window is None else max(0, len(row) + 1 - window))
            assert keys[entries].ravel()[: len(row)].tolist() == [0] * num_freed + row[num_freed:]
            held.update(entries[first : -(-len(row) // PAGE_SIZE)].tolist())
            self.seen["freed"] += first
        return held


@pytest.mark.parametrize("action", [lambda batch: batch.select([0, 0, 0]), copy.deepcopy])
def test_ctrl_c_frees_no_page_that_another_batch_holds(action, monkeypatch):
    memory, held = CacheMemory([*ATTENTION, RECURRENT], torch.device("cpu")), Sequences()
    held.extend(memory, np.ones((1, 6), bool))
    other = copy.deepcopy(held)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(pages.Pool, "retain", interrupt)
        action(other)
    other.clear()
    assert [table.pool.ref_counts(table.entries[0, 0]) for table in held.tables] == [1] * 4
    assert memory.states.ref_counts(held.states.slots[0]) == 1


@pytest.mark.parametrize("cache_tokens", [None, 120])
@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 80), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_each_row_holds_what_it_wrote_and_nothing_leaks(seeds, has_states, cache_tokens):
    seen = Counter()
    for seed in seeds:
        simulation = Simulation(seed, has_states, cache_tokens)
        for _ in range(60):
            simulation.act()
            simulation.check()
        simulation.batches.clear()
        assert [pool.used for pool in simulation.memory.all_pools] == [0] * (4 + has_states)
        seen += simulation.seen
    assert set(seen) == {"freed", "refused", *["out of pages"] * bool(cache_tokens)}
