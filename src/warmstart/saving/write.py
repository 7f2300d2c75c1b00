"""The course of every save: of a file, a folder, a step or a version, by one process or by many."""

from __future__ import annotations

import re

import msgspec
import xxhash

from warmstart.ranks import rivals
from warmstart.ranks.coordinator import SOLO, Coordinator
from warmstart.ranks.level import Moment, check_level
from warmstart.saving.content import Content
from warmstart.saving.draft import Draft, NewIndex, Part, Written
from warmstart.saving.shares import Receipt, agree_on_claims, agree_on_shares, index_of, part_of


def write_checkpoint(content: Content, draft: Draft, ranks: Coordinator) -> None:
    """Return once the checkpoint is committed. A failure on any rank is raised on all, and leaves the old one whole."""
    is_leader = draft.leader_of(ranks.rank) == ranks.rank
    try:
        try:
            with ranks.together(draft.topic):
                check_level(ranks, Moment(content.collectives, content.is_snapshot), draft.topic)
                draft.confer(ranks)
                assignment, plan = agree_on_shares(content, ranks, draft.nodes)
                if content.wait_for_copy is not None:
                    content.wait_for_copy(assignment)
                claim = agree_on_claims(draft.begin() if is_leader else None, draft, ranks)

                part = part_of(content, assignment, claim, ranks.rank)
                draft.counter.total_bytes = part.nbytes
                written = draft.write(part)
                if ranks is SOLO and draft.target and not draft.nodes and rivals.is_possible(content.collectives):
                    rivals.claim(draft.target, content.collectives, _digest_of(part, written))
                receipts = ranks.gather(Receipt(written, bytes(part.tree) if part.is_tree_wanted else None), Receipt)

                about = msgspec.structs.replace(draft.about, traits=content.traits, node_local=bool(draft.leaders))
                index = index_of(receipts, plan, about) if plan else None
                if draft.leaders:
                    index = _for_each_leader(index, draft, ranks)
                if index is not None:
                    draft.commit(index)

                if draft.leaders:  # no folder is pruned until all have the index, so there is a step that all have
                    ranks.barrier()
                if is_leader:
                    draft.tidy()
        finally:
            draft.close()
    finally:
        draft.close()  # again, in case Ctrl-C came in the first
    draft.finish()


def _digest_of(part: Part, written: Written) -> str:
    """Stand for the saved values, by the checksums that writing them has made."""
    tree = re.sub(rb'"([a-z]+):\d+"', rb'"\1"', bytes(part.tree))  # cuda:0 here is cuda:1 there
    shards = "".join(shard.checksum for shard in written.shards.values())
    return xxhash.xxh3_128_hexdigest(tree + written.block_sums + shards.encode())


def _for_each_leader(index: NewIndex | None, draft: Draft, ranks: Coordinator) -> NewIndex | None:
    """It goes as JSON, which its tree already is."""
    text = msgspec.json.encode(index)
    own = ranks.scatter([text if leader == rank else None for rank, leader in enumerate(draft.leaders)], bytes | None)
    return None if own is None else msgspec.json.decode(own, type=NewIndex)
