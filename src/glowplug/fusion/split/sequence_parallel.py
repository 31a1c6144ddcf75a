"""`sequence_parallel`: let each rank add and normalize only its own tokens, above a threshold.

The sum then stays split by tokens, so all that reads it must be the residual of a later sum. If no
norm follows that one, as at the end of a block that is compiled alone, it still becomes the op. It
adds the rank's own tokens between the two halves of its all-reduce, and so moves no more bytes.
"""

from collections.abc import Hashable
from dataclasses import replace

from torch.fx import Node

from glowplug.fusion.nodes import module_path, row_preserving_input
from glowplug.fusion.report import Match
from glowplug.fusion.split.sites import (
    RESIDUAL,
    TERM_INPUTS,
    SumSite,
    call_of,
    insert_op,
    is_sum_op,
    placed,
    why_unsafe,
)
from glowplug.fusion.split.sums import Sum, find_sum, is_all_reduce, value_users, with_row_views

_KIND = "sequence_parallel"


def fuse_sequence_parallel(
    sites: list[SumSite],
) -> tuple[list[tuple[Hashable, Match]], list[SumSite]]:
    """Change the calls in place. Return each match with a key for its place, and all calls."""
    matches = []
    by_node = {site.node: site for site in sites}
    for site in sites:
        sums = with_row_views(site.total)
        users = value_users(sums)
        exchange = site.call.exchange
        obstacle = next(
            (user for user in users if not _takes_split_sum(user, sums, exchange)), None
        )
        match = replace(site.match, kind=_KIND)
        if obstacle is not None:
            name = "the graph's output" if obstacle.op == "output" else obstacle.name
            reason = f"{name} needs the sum for all tokens"
            matches.append(placed(site.node, replace(match, residual=False, reason=reason)))
            continue

        site.change(splits_tokens=True)
        matches.append(placed(site.node, match))
        for user in users:
            later = by_node.get(user)
            if later is None:
                found = _sum_without_norm(user)
                assert found is not None
                adding = Match(_KIND, layers=(module_path(found.node),), residual=True)
                later = SumSite(insert_op(found), adding)
                by_node[later.node] = later
            later.change(residual_is_split=True)
    return matches, sorted(by_node.values(), key=lambda site: site.node)


def _takes_split_sum(user: Node, sums: list[Node], exchange: str) -> bool:
    """Whether all that `user` does with `sums` is to add one to a sum over the same ranks."""
    if is_sum_op(user):
        terms = user.args[TERM_INPUTS]
        assert isinstance(terms, list)
        is_residual = user.args[RESIDUAL] in sums and terms[0] not in sums
        return is_residual and call_of(user).exchange == exchange
    found = _sum_without_norm(user)
    if found is None or found.exchange != exchange or found.residual not in sums:
        return False
    return why_unsafe(found) is None


def _sum_without_norm(addition: Node) -> Sum | None:
    """Return the sum over ranks to which `addition` adds a residual, if it does that."""
    for node in addition.all_input_nodes:
        while (source := row_preserving_input(node)) is not None:
            node = source
        if is_all_reduce(node):
            found = find_sum(node)
            if found.total is addition:
                return replace(found, norm=None)
    return None
