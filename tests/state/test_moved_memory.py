"""Storages that are freed, shrunk, rebound or moved give right values or an error. A crash would end the test run."""

import threading

import pytest
import torch
from support import assert_same
from support.restoring import Meddler

import warmstart as ws
from warmstart.core.storage import MemoryMoved, borrow, host_storage
from warmstart.engine import gather
from warmstart.memory import addresses

COUNT = 12 << 20  # large enough for malloc to give the pages back, and for several threads to copy it
MOVES = {
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "shrunk": lambda tensor: tensor.untyped_storage().resize_(64),
    "shared": lambda tensor: tensor.share_memory_(),
}


@pytest.mark.parametrize("nbytes", [0, 64, 7999])
@pytest.mark.parametrize("save", [ws.save, ws.save_async])
def test_a_view_beyond_its_storage_is_not_saved(nbytes, save, path):
    flat = torch.ones(4000)
    view = flat[1000:2000]
    flat.untyped_storage().resize_(nbytes)
    with pytest.raises(ws.UnsupportedError, match=f"'view'.*needs 8000 bytes, and its storage has {nbytes}"):
        save({"view": view}, path)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_view_beyond_its_storage_is_not_restored_and_nothing_changes(hooked, path):
    ws.save(torch.nn.Linear(64, 64), path)
    model = torch.nn.Linear(64, 64)
    if hooked:
        model.register_load_state_dict_pre_hook(lambda *args: None)
    bias = model.bias.detach().clone()
    model.weight.untyped_storage().resize_(8)
    with pytest.raises(ws.MismatchError, match="weight.*released or shrunk"):
        ws.restore(model, path)
    assert torch.equal(model.bias, bias)


def test_a_parameter_rebound_during_a_save_gives_its_values_at_the_call(path):
    parameter = torch.nn.Parameter(torch.ones(COUNT))
    ws.save({"p": parameter}, path, progress=lambda *_: setattr(parameter, "data", torch.zeros(1)))
    assert ws.load(path)["p"].sum() == COUNT


def test_a_parameter_rebound_during_a_restore_fails_it(path):
    ws.save({"p": torch.ones(COUNT)}, path)
    parameter = torch.nn.Parameter(torch.zeros(COUNT))
    with pytest.raises(ws.Error, match="'p' was freed, resized or moved"):
        ws.restore({"p": parameter}, path, progress=lambda *_: setattr(parameter, "data", torch.zeros(COUNT)))


def test_a_parameter_that_another_object_rebinds_while_the_restore_is_planned_is_filled(path):
    ws.save({"p": torch.ones(9), "meddler": Meddler()}, path)
    parameter = torch.nn.Parameter(torch.zeros(9))
    ws.restore({"p": parameter, "meddler": Meddler(lambda: setattr(parameter, "data", torch.zeros(9)))}, path)
    assert parameter.sum() == 9


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("transposed", [False, True])
def test_memory_that_a_callback_moves_fails_the_save(move, transposed, path, both_paths, monkeypatch):
    monkeypatch.setattr(gather, "others_may_be_at_work", lambda: False)  # or a strided tensor is copied whole at once
    ws.save("old", path)
    tensor = torch.ones(1024, COUNT // 1024)
    with pytest.raises(ws.Error, match="'w' was freed, resized or moved"):
        ws.save({"w": tensor.T if transposed else tensor}, path, progress=lambda *_: MOVES[move](tensor))
    assert ws.load(path) == "old"


@pytest.mark.parametrize("move", MOVES)
def test_memory_that_a_callback_moves_fails_the_restore(move, path):
    ws.save({"w": torch.ones(COUNT)}, path)
    tensor = torch.zeros(COUNT)
    with pytest.raises(ws.Error, match="freed, resized or moved.*partly overwritten"):
        ws.restore({"w": tensor}, path, progress=lambda *_: MOVES[move](tensor))


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("transposed", [False, True])
def test_memory_moved_beside_an_overlapped_snapshot_gives_right_values_or_an_error(move, transposed, path):
    values = torch.rand(1024, COUNT // 1024)
    for delay_s in (0, 0.002, 0.005):
        parameter = torch.nn.Parameter(values.clone().T if transposed else values.clone())
        pending = ws.save_async({"p": parameter, "optim": torch.optim.SGD([parameter])}, path, overlap=True)
        threading.Event().wait(delay_s)
        MOVES[move](parameter)
        if (error := pending.exception()) is None:
            assert torch.equal(ws.load(path)["p"], values.T if transposed else values)
        else:
            assert "freed, resized or moved" in str(error)


def test_a_guarded_copy_survives_memory_that_goes_after_the_check(monkeypatch):
    tensor = torch.ones(COUNT)
    source = borrow(None, tensor.data_ptr(), tensor.nbytes)
    source.anchors = (None,)
    destination = host_storage(source.nbytes)
    monkeypatch.setattr(type(source), "check_in_place", lambda self: MOVES["freed"](tensor) and None)
    with pytest.raises(MemoryMoved):
        addresses.copy_runs([(source, 0, destination, 0, source.nbytes)], guarded=True)


def test_every_kind_of_view_is_right_when_saved_beside_another_thread(path):
    grid = torch.randn(700, 900, dtype=torch.complex64)
    state = [grid.clone().T, grid.clone().conj(), grid.clone()[::2, 1::3].conj(), grid.clone()[5]]
    saver = threading.Thread(target=ws.save, args=(state, path))
    saver.start()
    saver.join()
    assert_same(ws.load(path), state)


def test_a_restore_waits_for_a_snapshot_of_the_same_tensors(tmp_path, path):
    model = torch.nn.Linear(3000, 3000)
    ws.save(torch.nn.Linear(3000, 3000), path)
    expected = model.weight.detach().clone()
    with ws.Run(tmp_path / "run", [model, torch.optim.SGD(model.parameters())], overlap=True) as run:
        run.save(1)
        ws.restore(model, path)
    assert torch.equal(ws.load(run.path(1))[0]["weight"], expected)
