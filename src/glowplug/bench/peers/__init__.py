"""Peers: other libraries' kernels, timed beside ours. No library is imported until it is needed."""

from pathlib import Path

from glowplug.bench.peers import b12x, flashinfer, torch, vllm
from glowplug.bench.peers.base import Peer
from glowplug.bench.peers.vllm_source import VllmSource
from glowplug.target import Target


def all_peers(target: Target, vllm_package: Path | None) -> list[Peer]:
    """Return the peers of every op. One whose library is missing says so when it is prepared."""
    return [
        *torch.PEERS,
        *vllm.peers(VllmSource(vllm_package, target)),
        *b12x.PEERS,
        *flashinfer.PEERS,
    ]
