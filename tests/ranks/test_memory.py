"""Snapshots in the memory of several nodes. The ranks' side is in memory_scenarios.py."""

import pytest
from support import slow
from support.memory import linux, own_memory
from support.ranks import ranks_running

pytestmark = [linux, pytest.mark.timeout(180)]

ranks = ranks_running("memory_scenarios.py")
ONE, PAIRS, UNEVEN, FOUR = [0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 1, 1], [0, 1, 2, 3]


@pytest.fixture
def call(ranks, tmp_path):
    with own_memory() as memory:
        yield lambda name, *args: ranks.call(name, tmp_path, memory, *args)


@pytest.mark.parametrize(
    ("kind", "nodes"),
    [
        *(("sharded", FOUR), ("replicated", UNEVEN), ("hybrid", PAIRS)),
        *(slow("sharded", PAIRS), slow("sharded", UNEVEN), slow("replicated", PAIRS), slow("replicated", FOUR)),
        *(slow("hybrid", UNEVEN), slow("hybrid", FOUR)),
    ],
)
def test_a_lost_node_gets_its_part_from_its_neighbour(call, kind, nodes):
    call("a_lost_node_gets_its_part_from_its_neighbour", kind, nodes)


@pytest.mark.parametrize(
    ("kind", "nodes", "copies", "sent"),
    [
        ("replicated", PAIRS, 2, 0),
        ("sharded", FOUR, 1, 1),
        slow("replicated", ONE, 2, 0),
        slow("sharded", ONE, 2, 0),
        slow("hybrid", PAIRS, 2, 0),
    ],
)
def test_a_node_holds_two_copies_of_its_part_and_of_its_neighbours_and_replicas_are_not_sent(
    call, kind, nodes, copies, sent
):
    call("memory_and_traffic_are_bounded", kind, nodes, copies, sent)


@pytest.mark.parametrize(
    "scenario",
    [
        ["ranks_may_come_back_on_other_nodes"],
        slow(["two_lost_neighbours_leave_the_disk"]),
        ["a_flipped_bit_is_made_up_for_by_another_node", "sharded"],
        slow(["a_flipped_bit_is_made_up_for_by_another_node", "replicated"]),
        ["a_flipped_bit_on_one_rank_takes_all_to_the_snapshot_before"],
        slow(["a_node_is_replaced_while_the_mirror_is_away", 5]),
        ["a_node_is_replaced_while_the_mirror_is_away", 7],
        ["fewer_ranks_resume_a_snapshot"],
        ["a_failing_job_writes_what_one_rank_has_all_of", PAIRS, [5, 7]],
        slow(["a_failing_job_writes_what_one_rank_has_all_of", FOUR, [5]]),
        ["a_loop_of_ones_own_ends_between_saves", ONE, [5, 7]],
        ["a_loop_of_ones_own_ends_between_saves", FOUR, [5]],
        ["one_ranks_nan_spoils_the_snapshot_on_all", 1, 0],
        ["one_ranks_nan_spoils_the_snapshot_on_all", 7, 6],
        slow(["a_neighbour_out_of_reach_costs_only_its_copy"]),
        ["one_ranks_doubt_drops_the_snapshot_on_all"],
        ["a_rank_without_room_fails_the_snapshot_on_all_and_not_the_save"],
        ["ranks_agree_on_intervals_by_the_clock", "auto"],
        slow(["ranks_agree_on_intervals_by_the_clock", "timedelta"]),
    ],
    ids=lambda scenario: "-".join(map(str, scenario)),
)
def test_snapshots_hold(call, scenario):
    call(*scenario)
