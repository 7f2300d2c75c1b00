"""Real processes of jax.distributed, with two devices each. Their side is in jax_jobs.py."""

import pathlib
import shutil

import numpy as np
import pytest
from support import assert_same, jax_hosts, need

import warmstart as ws

jax = need("jax")
SCRIPT = pathlib.Path(__file__).with_name("jax_jobs.py")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    jobs = "save_meshes", "restore_meshes", "save_keys", "without_a_group", "preempted_training"
    jax_hosts(2, SCRIPT, folder := tmp_path_factory.mktemp("jax"), *jobs)
    return folder


def test_one_process_loads_what_two_saved_on_any_mesh(saved):
    with pytest.warns(UserWarning, match="rank"):
        arrays = ws.load(saved / "meshes", framework="numpy")["arrays"]
    assert_same(arrays, {f"w{n}": np.random.default_rng(n).random((12, 24, 12), np.float32) for n in range(24)})
    assert (
        ws.open(saved / "meshes").details["stored_bytes"] < 1.1 * sum(each.nbytes for each in arrays.values()) + 30_000
    )


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 3])
def test_another_number_of_processes_restores_onto_other_meshes(processes, saved):
    jax_hosts(processes, SCRIPT, saved, "restore_meshes")


@pytest.mark.slow
def test_a_new_host_derives_the_keys_that_were_each_hosts_own(saved):
    jax_hosts(1, SCRIPT, saved, "save_keys")
    jax_hosts(3, SCRIPT, saved, "restore_keys")
    for count in (1, 2):
        hosts = [np.load(saved / f"keys{count}-{rank}.npz") for rank in range(3)]
        for name in ("own", "old"):
            keys = [host[name].tolist() for host in hosts]
            assert keys[:count] == [[0, 10], [0, 11]][:count] and len(set(map(tuple, keys))) == 3
        assert [host["shared"].tolist() for host in hosts] == [[0, 10]] * 3


def test_hosts_that_save_other_values_to_one_path_are_told_to_pass_the_group(saved):
    [refused] = saved.glob("refused*")
    assert "group='jax'" in refused.read_text()
    assert ws.load(saved / "rivals.safetensors")["w"].tolist() == [1 - int(refused.name[-1])] * 2


def test_a_preempted_run_that_lost_a_host_ends_as_an_unbroken_one(saved):
    shutil.rmtree(saved / "broken1")
    jax_hosts(2, SCRIPT, saved, "resumed_training")
    ends = [ws.load(saved / name / "step-000040", framework="numpy", exclude="key") for name in ("broken", "unbroken")]
    assert_same(ends[0]["params"], ends[1]["params"])


@pytest.mark.slow
def test_a_failure_or_a_late_process_is_an_error_on_all_and_later_saves_work(tmp_path):
    jax_hosts(2, SCRIPT, tmp_path, "trouble")
    assert len(ws.open(tmp_path / "many").tensors) == 25_000


def test_without_jax_distributed_the_group_is_this_process(tmp_path):
    ws.save({"w": jax.numpy.ones(3)}, tmp_path / "ckpt", group="jax")
    assert (tmp_path / "ckpt").is_dir() and ws.restore({"w": jax.numpy.zeros(3)}, tmp_path / "ckpt", group="jax")[
        "w"
    ].all()
