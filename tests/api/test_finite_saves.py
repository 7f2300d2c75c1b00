"""A draft that checks counts the bytes of the entries that hold NaN or infinity, in the pass that hashes them."""

import io

import ml_dtypes
import numpy as np
import pytest
import torch
from support import forked

import warmstart as ws
from warmstart.core.dtype import BY_NAME, to_numpy
from warmstart.engine.finite import count_not_finite
from warmstart.formats.native import folder_index
from warmstart.memory.checksums import BlockHasher, block_digest
from warmstart.memory.probes import Probes
from warmstart.run.step_draft import StepDraft
from warmstart.saving.draft import Draft, FileDraft
from warmstart.series.copying import copy
from warmstart.series.opening import Opened
from warmstart.stores.locate import folder_of

FLOATS = [name for name, each in BY_NAME.items() if (each.is_floating or each.is_complex) and name != "complex32"]


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setattr(Draft, "checks_finite", True)


def manifest_of(folder):
    return folder_index.read(folder_of(folder).child(folder_index.INDEX_NAME)).manifest


def counted(state, folder, **options):
    ws.save(state, f"{folder}/", **options)
    return manifest_of(folder).not_finite


def spoiled(size, at=-1, dtype=np.float32):
    values = np.ones(size, dtype)
    values[at] = np.nan
    return values


@pytest.mark.parametrize("name", [name for name in FLOATS if BY_NAME[name].itemsize <= 2])
def test_every_bit_pattern_of_a_narrow_type_is_judged_as_numpy_does(name, every_core):
    dtype = BY_NAME[name]
    values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    probes = Probes([name] * values.size, range(0, values.nbytes + 1, dtype.itemsize))
    probes.look(0, values.view(np.uint8).data)
    with np.errstate(invalid="ignore"):
        assert probes.found() == list(np.flatnonzero(~np.isfinite(values.view(to_numpy(dtype)).astype(np.float32))))


@pytest.mark.parametrize("seed", range(30))
def test_runs_cut_anywhere_between_values_give_the_same_finds_and_checksums(seed, every_core):
    rng, unit = np.random.default_rng(seed), 8192
    names = list(rng.choice(["float32", "bfloat16", "complex128", "float8_e4m3fnuz", "int32"], 12))
    sizes = [16 * int(rng.choice([0, 1, 64, 512, rng.integers(3000)])) for _ in names]
    offsets = np.cumsum([0, *sizes]).tolist()
    data, want = rng.integers(0, 64, offsets[-1], np.uint8), []
    for position, name in enumerate(names):
        values = data[offsets[position] : offsets[position + 1]].view(to_numpy(BY_NAME[name]))
        if name == "int32":
            values[:] = -1
        elif values.size and rng.random() < 0.5:
            values[rng.choice([0, -1, rng.integers(values.size)])] = np.nan
            want.append(position)
    hasher = BlockHasher(data.size, unit, probes := Probes(names, offsets))
    cuts = sorted({0, *range(16 * int(rng.integers(512)), data.size, 5 * unit), data.size})
    for at in rng.permutation(len(cuts) - 1):
        hasher.add(cuts[at], data[cuts[at] : cuts[at + 1]].data)
    assert probes.found() == want
    assert hasher.digests == [block_digest(data[at : at + unit].data) for at in range(0, data.size, unit)]


@pytest.mark.parametrize("compress", [False, True])
def test_each_type_is_counted_and_its_largest_value_is_not(compress, tmp_path, checking, every_core):
    kinds = [to_numpy(BY_NAME[name]) for name in FLOATS if not name.startswith(("float4", "float6"))]
    kinds += [np.dtype(np.longdouble), np.dtype(np.clongdouble)]
    state = {f"fine {kind}": np.full(1001, ml_dtypes.finfo(kind).max, kind) for kind in kinds}
    assert counted(state | {"bits": np.full(99, -1)}, tmp_path, compress=compress) == 0
    state |= {f"bad {kind}": spoiled(1001, dtype=kind) for kind in kinds}
    state["halves"] = torch.tensor([1, torch.inf], dtype=torch.float16).view(torch.complex32)
    bad_bytes = sum(1001 * kind.itemsize for kind in kinds) + 4
    assert counted(state, tmp_path, compress=compress, shard_bytes=9000) == bad_bytes


def test_large_strided_and_swapped_tensors_are_counted_on_any_store(root, checking):
    size = 1_200_000
    state = {
        "first": spoiled(size, 0),
        "fine": spoiled(size, 1)[::2],
        "transposed": spoiled(size, 777_777).reshape(1000, -1).T,
        "swapped": spoiled(size).astype(">f4"),
        "lazy": ws.Lazy("float32", (9,), lambda: spoiled(9)),
    }
    assert counted(state, root) == 4 * (3 * size + 9)


def test_views_count_by_their_own_type_and_values(tmp_path, checking):
    values = spoiled(100, 50)
    assert counted({"a": values[:60], "b": values[40:]}, tmp_path) == values.nbytes
    assert counted({"a": values[1::2], "b": values[1:50]}, tmp_path) == 0
    assert counted({"bytes": values.view(np.uint8), "b": values[40:]}, tmp_path) == values.nbytes
    assert counted({"a": values, "tied": values, "wide": torch.tensor([torch.nan]).expand(5, 5)}, tmp_path) == 404


def test_four_bit_weights_in_a_floating_tensor_are_not_numbers(tmp_path, checking):
    state = {"w": spoiled((8, 1)), "w.quant_state.bitsandbytes__nf4": np.ones(3, np.uint8), "w.absmax": spoiled(2)}
    assert counted(state, tmp_path) == 8


def test_a_stream_is_counted_and_has_the_same_bytes(monkeypatch):
    state, plain, checked, counts = {"a": spoiled(99_999), "b": np.ones(99_999)}, io.BytesIO(), io.BytesIO(), []
    monkeypatch.setattr(FileDraft, "tidy", lambda draft: counts.append(draft.not_finite))
    ws.save(state, plain)
    monkeypatch.setattr(FileDraft, "checks_finite", True)
    ws.save(state, checked)
    assert counts == [None, 4 * 99_999] and plain.getvalue() == checked.getvalue()


def test_a_linked_shard_gets_a_true_count_which_a_copy_keeps(tmp_path, monkeypatch):
    with ws.Run(tmp_path / "run", {"w": spoiled(9)}, keep=ws.keep.last(9), leave_out=[ws.RandomState]) as run:
        for step in (1, 2, 3):
            monkeypatch.setattr(StepDraft, "checks_finite", step > 1)
            run.save(step).result()
    copy(str(tmp_path / "run"), str(tmp_path / "copy"))
    for name in ("run", "copy"):
        manifests = [manifest_of(tmp_path / name / f"step-00000{step}") for step in (1, 2, 3)]
        shards = [(shard.linked, shard.not_finite) for each in manifests for shard in each.shards.values()]
        assert [each.not_finite for each in manifests] == [None, 36, 36]
        assert shards == [(False, 0), (True, 36), (True, 36)]


def save_pieces(folder):
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    dist.init_process_group("gloo")
    Draft.checks_finite, mesh = True, DeviceMesh("cpu", [0, 1])
    own = torch.tensor([torch.nan if dist.get_rank() else 1.0])
    pieces = {"one": own.clone(), "both": torch.tensor([torch.inf]), "none": torch.ones(1)}
    state = {name: DTensor.from_local(piece, mesh, [Shard(0)]) for name, piece in pieces.items()}
    ws.save(state | {"own": own}, folder, group=dist.group.WORLD)
    dist.destroy_process_group()


def test_the_count_is_the_sum_over_all_ranks(tmp_path):
    assert forked.on_ranks(2, save_pieces, str(tmp_path)) == [0, 0]
    assert manifest_of(tmp_path).not_finite == 4 * 4


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_a_checkpoint_that_recorded_nothing_is_counted_by_reading(name, tmp_path, every_core):
    bad = torch.tensor([1, torch.nan])
    state = {"a": bad, "tied": bad, "b": bad.to(torch.float8_e4m3fnuz), "c": torch.ones(3), "d": torch.tensor([-1])}
    (torch.save if name == "a.pt" else ws.save)(state, tmp_path / name)
    with Opened(tmp_path / name) as index:
        assert count_not_finite(index) == 8 + 2
