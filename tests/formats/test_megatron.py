"""Megatron's layouts, made as its source makes them."""

import argparse
import json
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same, cli
from support.examples import WEIGHT, zarr_array

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart", "ignore:torch.distributed is")
TENSORS = {"decoder.weight": torch.tensor(WEIGHT)}
GROUPS = {"param_groups": [{"lr": 0.5, "step": 20}]}


def common(iteration=20):
    return {"args": argparse.Namespace(hidden_size=6), "iteration": iteration, "optimizer": GROUPS}


def finish(folder, backend, iteration=20):
    torch.save(common(iteration), folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": backend, "sharded_backend_version": 1}))
    return folder


def over_dcp(folder, items=TENSORS, iteration=20):
    dcp.save(items, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    return finish(folder, "torch_dist", iteration)


def over_zarr(folder):
    zarr_array(folder / "decoder.weight", WEIGHT, [2, 6])
    (folder / "rng_state").mkdir()
    for rank in range(2):
        torch.save({"seed": rank}, folder / f"rng_state/shard_0.{rank}_1.2.pt")
    return finish(folder, "zarr")


def with_common_as_an_item(folder):
    (over_dcp(folder, TENSORS | {"common_state/shard_0_1": [common()]}) / "common.pt").unlink()
    return folder


@pytest.mark.parametrize("save", [over_dcp, over_zarr, with_common_as_an_item])
def test_the_common_state_lies_beside_the_tensors(tmp_path, save):
    tree = ws.load(save(tmp_path))
    assert_same(tree["decoder.weight"], TENSORS["decoder.weight"])
    with ws.open(tmp_path) as checkpoint:
        assert checkpoint.format == "megatron" and "unread" not in checkpoint.details
    assert (tree["iteration"], tree["optimizer"]) == (20, GROUPS)
    assert tree["args"] == argparse.Namespace(hidden_size=6)


def test_a_state_takes_what_it_has_of_the_common_part(tmp_path):
    live = {"decoder.weight": torch.zeros(4, 6), "iteration": 0}
    ws.restore(live, over_dcp(tmp_path) / ".metadata")
    assert_same(live, TENSORS | {"iteration": 20})


def test_each_ranks_object_is_read_from_its_file(tmp_path):
    tree = ws.load(over_zarr(tmp_path))
    assert [tree[f"rng_state/shard_0.{rank}_1.2"] for rank in range(2)] == [[{"seed": 0}], [{"seed": 1}]]


@pytest.mark.parametrize(
    ("save", "lost"),
    [
        (over_dcp, "common.pt"),
        (over_dcp, ".metadata"),
        (over_zarr, "metadata.json"),
        (over_zarr, "decoder.weight/1.0"),
        (over_zarr, "decoder.weight/.zarray"),
        (over_zarr, "rng_state/shard_0.1_1.2.pt"),
    ],
)
def test_a_lost_file_is_an_error(tmp_path, save, lost):
    (save(tmp_path) / lost).unlink()
    with pytest.raises(ws.CorruptError, match="lacks|missing"):
        ws.load(tmp_path)


def test_a_name_in_both_parts_is_refused(tmp_path):
    with pytest.raises(ws.FormatError, match="'iteration' is both"):
        ws.open(over_dcp(tmp_path, {"iteration": torch.ones(1)}))


def test_another_tools_metadata_json_changes_nothing(tmp_path):
    dcp.save(TENSORS, checkpoint_id=tmp_path)
    (tmp_path / "metadata.json").write_text("{}")
    assert_same(ws.load(tmp_path), TENSORS)


def test_a_tensor_stored_as_flattened_cells_gets_its_shape_back(tmp_path):
    """Each cell of (2, 3) is cut after its fourth value, as between two data-parallel ranks."""
    cells = torch.tensor(WEIGHT).view(2, 2, 2, 3).transpose(1, 2).reshape(2, 2, 6)
    runs = [(row, column, *run) for row in range(2) for column in range(2) for run in ((0, 4), (4, 6))]
    parts = {str(run): cells[run[0], run[1], run[2] : run[3]].clone().view(1, 1, -1) for run in runs}
    metadata = pickle.loads((over_dcp(tmp_path, parts) / ".metadata").read_bytes())
    places = {index.fqn: place for index, place in metadata.storage_data.items()}
    chunks = [dcp.ChunkStorageMetadata(torch.Size(run[:3]), parts[str(run)].shape) for run in runs]
    properties = metadata.state_dict_metadata[str(runs[0])].properties
    metadata.state_dict_metadata = {"exp_avg": dcp.TensorStorageMetadata(properties, cells.shape, chunks)}
    metadata.storage_data = {dcp.metadata.MetadataIndex("exp_avg", run[:3]): places[str(run)] for run in runs}
    metadata.mcore_data = {"exp_avg": {"nd_reformulated_orig_global_shape": (4, 6)}}
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_same(ws.load(tmp_path)["exp_avg"], torch.tensor(WEIGHT))


@pytest.mark.parametrize(("text", "iteration"), [("10\n", 10), ("release", 0)])
def test_a_run_stands_for_what_its_tracker_names(tmp_path, text, iteration):
    for name, number in (("release", 0), ("iter_0000010", 10), ("iter_0000020", 20)):
        over_dcp(tmp_path / name, iteration=number)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text(text)
    assert ws.load(tmp_path)["iteration"] == iteration
    assert cli("verify", tmp_path)[0] == 0


def test_no_other_iteration_stands_in_for_a_lost_one(tmp_path):
    over_dcp(tmp_path / "iter_0000010")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("20")
    with pytest.raises(ws.CorruptError, match="iter_0000020"):
        ws.open(tmp_path)


def by_rank(folder, names, **args):
    for name in names:
        (folder / name).mkdir(parents=True)
        torch.save({"args": argparse.Namespace(**args), "model": TENSORS}, folder / name / "model_optim_rng.pt")
    return folder


def test_one_rank_comes_with_its_distributed_optimizer(tmp_path):
    by_rank(tmp_path, ["mp_rank_00"], tensor_model_parallel_size=1)
    torch.save({"exp_avg": torch.ones(24)}, tmp_path / "mp_rank_00/distrib_optim.pt")
    tree = ws.load(tmp_path)
    assert_same([tree["model"], tree["distrib_optim"]], [TENSORS, {"exp_avg": torch.ones(24)}])


@pytest.mark.parametrize(
    ("names", "args"),
    [(["mp_rank_00", "mp_rank_01"], {"tensor_model_parallel_size": 2}), (["mp_rank_00_000", "mp_rank_00_001"], {})],
)
def test_no_rank_stands_for_a_model_that_several_share(tmp_path, names, args):
    folder = by_rank(tmp_path / "iter_0000020", names, **args)
    with pytest.raises(ws.FormatError, match="several"):
        ws.open(folder)
    shutil.rmtree(folder / names[1])
    with pytest.raises(ws.CorruptError, match="several ranks share"):
        ws.open(folder)
    assert_same(ws.load(folder / names[0])["model"], TENSORS)
