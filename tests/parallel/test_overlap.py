"""Token chunks, overlapped collectives and their thresholds, against sums in one process."""

import os
from unittest.mock import patch

import pytest
import torch

from glowplug.errors import RankError
from glowplug.parallel.exchange import Exchange, sum_of_parts
from glowplug.parallel.overlap import all_gather_and_consume, produce_and_reduce_scatter
from glowplug.parallel.ranks import RankGroup
from glowplug.parallel.symmetric_memory import are_all_peers
from glowplug.parallel.thresholds import Thresholds, set_thresholds, thresholds_of
from glowplug.parallel.tokens import TokenSplit
from tests.parallel.overlap_support import WIDTH, check_pipelines, term_of
from tests.parallel.support import on_ranks, recorded_collectives

CPU = torch.device("cpu")
SEQUENCE_PARALLEL, ASYNC_TP = "GLOWPLUG_SEQUENCE_PARALLEL_TOKENS", "GLOWPLUG_ASYNC_TP_TOKENS"


def check_reduce_scatter(exchange, tokens):
    split, size = TokenSplit(exchange, tokens), exchange.size
    term = term_of(exchange.rank, tokens)
    total = sum(term_of(rank, tokens) for rank in range(size))
    plain = split.all_gather(sum_of_parts(split.reduce_scatter(term)))
    torch.testing.assert_close(plain, total)
    assert torch.equal(plain, total) or not exchange.in_rank_order

    in_flight, waited = [], []

    def produce(rank, out):
        in_flight.append(len(started) - len(waited))
        out.copy_(split.chunk_of(term, rank))

    def wait(work):
        waited.append(RankGroup.wait(exchange.ranks, work))

    with recorded_collectives(exchange) as started, patch.object(exchange.ranks, "wait", wait):
        parts = produce_and_reduce_scatter(split, produce, WIDTH, term.dtype, CPU)
    assert in_flight == list(range(size))
    assert sum(sent.nbytes for _, sent in started) == (size - 1) * parts[0].nbytes
    assert torch.equal(split.all_gather(sum_of_parts(parts)), total)


def check_all_gather(exchange, tokens):
    split, size = TokenSplit(exchange, tokens), exchange.size
    # The first has an odd number of bytes, behind which the second must still be aligned.
    wholes = [term_of(9, tokens)[:, :3].mul(9).char(), term_of(8, tokens)]
    own = [split.own(whole).contiguous() for whole in wholes]
    for chunks, whole in zip(split.all_gather_together(own), wholes, strict=True):
        assert torch.equal(split.join(chunks), whole)

    in_flight, waited, seen = [], [], {}

    def consume(rank, tensors):
        in_flight.append(len(started) - len(waited))
        assert tensors[1].data_ptr() % 16 == 0
        seen[rank] = [tensor.clone() for tensor in tensors]

    def wait(work):
        waited.append(RankGroup.wait(exchange.ranks, work))

    with recorded_collectives(exchange) as started, patch.object(exchange.ranks, "wait", wait):
        all_gather_and_consume(exchange, own, consume)
    assert in_flight == list(reversed(range(size)))
    assert len(started) == size - 1
    for index, whole in enumerate(wholes):
        assert torch.equal(torch.cat([seen[rank][index] for rank in range(size)])[:tokens], whole)


def check_thresholds(group):
    exchange = Exchange.of(group)
    os.environ[ASYNC_TP] = "64" if exchange.rank == 1 else "32"
    with pytest.raises(ValueError, match="async_tp threshold: rank 0 has 32, and rank 1 has 64"):
        thresholds_of(exchange, CPU)
    os.environ[ASYNC_TP] = "many" if exchange.rank == 1 else "32"
    with pytest.raises(ValueError, match=f"{ASYNC_TP} must be a number of tokens or off"):
        thresholds_of(exchange, CPU)
    os.environ[ASYNC_TP] = "32"
    assert thresholds_of(exchange, CPU) == Thresholds(async_tp=32)
    set_thresholds(group, Thresholds(sequence_parallel=4))
    with recorded_collectives(exchange) as started:
        assert thresholds_of(exchange, CPU) == Thresholds(sequence_parallel=4)
    assert not started


def check_all(group):
    for in_rank_order in (False, True):
        exchange = Exchange.of(group, in_rank_order=in_rank_order)
        for tokens in (1, 4, 6, 7):
            check_reduce_scatter(exchange, tokens)
            check_all_gather(exchange, tokens)
    check_thresholds(group)


@pytest.mark.slow
def test_chunks_match_one_process_and_overlap_their_transfers():
    on_ranks(3, check_all)


class SharedFiles:
    """Stands for the workspace of symmetric memory: a file for each rank, which all of them map."""

    def __init__(self, group, folder):
        self.group, self.rank, self.world_size = group, group.rank(), group.size()
        self.buffers = [
            torch.from_file(str(folder / str(rank)), shared=True, size=4096, dtype=torch.uint8)
            for rank in range(self.world_size)
        ]
        self.barriers = 0

    def get_buffer(self, rank, shape, dtype, storage_offset=0):
        return self.buffers[rank].view(dtype)[storage_offset:][: shape.numel()].view(shape)

    def barrier(self, channel):
        self.barriers += 1
        torch.distributed.barrier(self.group)


def run_torchs_pipelines(group, folder):
    library = "torch.distributed._symmetric_memory"
    exchange, workspace = Exchange.of(group), SharedFiles(group, folder)
    with (
        patch("glowplug.parallel.symmetric_memory.is_usable", return_value=True),
        patch(f"{library}.get_symm_mem_workspace", return_value=workspace),
        patch(f"{library}._get_backend_stream"),
        patch("torch.accelerator.current_stream"),
        patch("torch.cuda.current_stream"),
        patch("torch.cuda.device"),
        patch("torch.cuda._sleep"),
    ):
        check_pipelines(exchange, CPU)
        assert workspace.barriers

        # A GPU would wait at the first barrier for good.
        workspace.barriers = 0
        with patch.object(exchange.ranks.health, "check", side_effect=RankError("died", [1])):
            with pytest.raises(RankError):
                all_gather_and_consume(exchange, [term_of(0, 1)], lambda *_: None)
            split = TokenSplit(exchange, 1)
            with pytest.raises(RankError):
                produce_and_reduce_scatter(split, lambda *_: None, WIDTH, torch.float32, CPU)
        assert not workspace.barriers


@pytest.mark.slow
def test_torchs_pipelines_for_symmetric_memory_give_the_same(tmp_path):
    for rank in range(3):
        (tmp_path / str(rank)).write_bytes(bytes(4096))
    on_ranks(3, run_torchs_pipelines, tmp_path)


def test_thresholds_come_from_the_environment(monkeypatch):
    monkeypatch.setenv(SEQUENCE_PARALLEL, "8")
    monkeypatch.setenv(ASYNC_TP, "4")
    thresholds = Thresholds.from_environment()
    assert [thresholds.splits_tokens(tokens) for tokens in (7, 8)] == [False, True]
    assert [thresholds.overlaps(tokens) for tokens in (7, 8)] == [False, True]
    monkeypatch.setenv(ASYNC_TP, "off")
    assert not Thresholds.from_environment().overlaps(10**6)
    with pytest.raises(ValueError, match="async_tp must be between 1"):
        Thresholds(async_tp=0)


def test_symmetric_memory_needs_every_pair_of_cards_to_be_peers():
    def card(name, peers):
        return {"name": name, "peers": list(peers)}

    assert are_all_peers([card("a", "bc"), card("b", "a")])
    assert not are_all_peers([card("a", "bc"), card("b", "a"), card("c", "a")])
    assert not are_all_peers([card("a", "b"), card("a", "b")])
    assert not are_all_peers([card("a", "b"), None])
