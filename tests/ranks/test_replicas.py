"""DDP, ZeroRedundancyOptimizer, and calls that lack `group`. The ranks' side is in replica_scenarios.py."""

import pytest
from support import slow
from support.ranks import ranks_running

pytestmark = pytest.mark.timeout(120)


ranks = ranks_running("replica_scenarios.py")


@pytest.mark.parametrize(
    "how",
    [
        *("plain", "view small hook", "static twice spare", "accumulates find spare", "afterwards"),
        *map(
            slow,
            (
                *("accumulates view norm", "inner frozen", "view zeros find", "apart"),
                "nested",
                "view zeros",
                "accumulates view afterwards",
                "static view zeros",
                "compiled",
                "builtin",
                "sparse",
                "find",
                "static view builtin small",
                "static afterwards",
            ),
        ),
    ],
)
def test_ddp_resumes_exactly_after_each_of_its_first_steps(how, ranks, tmp_path):
    ranks.call("ddp_resumes_exactly", tmp_path, how, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("how", "stop"), [("plain", 3), ("static", 1), slow("static", 2), slow("static", 3), slow("small hook", 2)]
)
def test_ddp_goes_on_exactly_for_several_steps(how, stop, ranks, tmp_path):
    ranks.call("ddp_resumes_exactly", tmp_path, how, [stop, stop + 3])


@pytest.mark.parametrize(("how", "step"), [("view hook", 0), ("plain", 2), ("static", 1), slow("static", 0)])
def test_ddp_repeats_itself_after_a_rollback(how, step, ranks, tmp_path):
    ranks.call("ddp_rolls_back_exactly", tmp_path, how, step)


@pytest.mark.parametrize(
    "case",
    [
        ("zero", 4, "zero", 4),
        ("zero", 4, "views", 3),
        ("zero", 2, "zero", 4),
        ("zero", 3, "plain", 1),
        ("plain", 2, "zero", 2),
        ("own loader", 3, "own loader", 2),
    ],
    ids=str,
)
def test_a_zero_optimizer_resumes_on_any_number_of_ranks(case, ranks, tmp_path):
    ranks.call("zero_on_other_ranks", tmp_path, *case)


def test_an_edit_takes_effect_in_a_zero_optimizer(ranks, tmp_path):
    ranks.call("zero_with_an_edit", tmp_path)


def test_zero_optimizers_of_two_subgroups_keep_apart(ranks, tmp_path):
    ranks.call("zero_within_pairs", tmp_path)


@pytest.mark.parametrize("writer", ["torch", "warmstart"])
def test_a_consolidated_zero_optimizer_restores(writer, ranks, tmp_path):
    ranks.call("zero_consolidated", tmp_path / "file", writer)


@pytest.mark.parametrize("is_stale", [False, True])
def test_part_of_a_zero_optimizer_is_not_saved_as_the_whole(is_stale, ranks, tmp_path):
    ranks.call("zero_in_part", tmp_path / "file", is_stale)


@pytest.mark.parametrize("how", ["file", "folder", "background", "plain value", "turns", "run"])
def test_only_one_rank_may_save_its_own_values_to_a_path(how, ranks, tmp_path):
    ranks.call("saves_to_one_path", tmp_path, how)


def test_equal_values_own_paths_and_one_rank_alone_need_no_group(ranks, tmp_path):
    ranks.call("sound_saves_without_a_group", tmp_path)


def test_a_forked_child_leaves_its_parents_store_alone(ranks, tmp_path):
    ranks.call("child_of_a_rank_saves", tmp_path)


@pytest.mark.parametrize("how", ["wrapper", "inner module", "before wrapping", "another step"])
def test_training_on_after_one_replica_was_restored_is_an_error(how, ranks, tmp_path):
    ranks.call("lone_replica", tmp_path, how)


def test_a_run_that_resumed_one_replica_saves_no_more(ranks, tmp_path):
    ranks.call("lone_run", tmp_path)


@pytest.mark.parametrize("how", ["all, in turns", "rank 0's Run, and then the others", "rank 0, to evaluate"])
def test_restores_that_leave_the_replicas_equal_need_no_group(how, ranks, tmp_path):
    ranks.call("sound_restores_without_a_group", tmp_path, how)


@pytest.mark.parametrize("savers", [1, 2])
def test_a_ranks_generators_go_to_no_other(savers, ranks, tmp_path):
    ranks.call("generators_stay_with_their_rank", tmp_path, savers)


@pytest.mark.parametrize(
    ("what", "count"),
    [
        *(("parameter", count) for count in (0, 2, 4)),
        ("moments", 2),
        ("state_dict", 1),
        ("names", 2),
        ("not strict", 2),
    ],
)
def test_weights_that_differ_by_rank_need_as_many_ranks(what, count, ranks, tmp_path):
    ranks.call("weights_that_differ", tmp_path, what, count)


def test_buffers_that_ddp_broadcasts_take_rank_0s_values_on_fewer_ranks(ranks, tmp_path):
    ranks.call("buffers_on_fewer_ranks", tmp_path)


@pytest.mark.parametrize("count", [2, 4])
def test_the_log_tells_of_a_change_in_the_number_of_ranks(count, ranks, tmp_path):
    ranks.call("run_on_other_ranks", tmp_path, count)


@pytest.mark.parametrize("how", ["plain", "run", "mesh"])
def test_ranks_at_different_training_steps_commit_nothing(how, ranks, tmp_path):
    ranks.call("saves_at_different_steps", tmp_path, how)


@pytest.mark.parametrize(
    ("absentees", "has_met_before"), [([1, 3], True), ([0], False), slow([0], True), slow([2], False)]
)
def test_a_rank_that_is_waited_for_is_named_meanwhile(absentees, has_met_before, ranks, tmp_path):
    ranks.call("rank_that_is_waited_for", tmp_path, absentees, has_met_before)


def test_messages_between_pipeline_stages_are_not_taken_for_steps(ranks, tmp_path):
    ranks.call("saves_after_messages_between_stages", tmp_path)
    ranks.stop()  # their counts of collectives tell nothing from now on
