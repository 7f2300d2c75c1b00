import os

import pytest
import torch
from integrations.jobs import lightning_job, lightning_module
from support import assert_same, need

import warmstart as ws

lightning = need("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_lightning_that_would_resume_another_way_is_refused_before_the_job_starts(monkeypatch):
    monkeypatch.setattr(lightning.pytorch, "__version__", "2.5.0.post0")
    with pytest.raises(ws.UnsupportedError, match=r"Upgrade it to 2\.5\.5"):
        ws.lightning.CheckpointIO()


def test_top_k_last_and_hyperparameters_and_the_way_to_inference(tmp_path):
    with pytest.warns(UserWarning, match="hyper_parameters.activation are code"):
        weights = lightning_job(tmp_path, epochs=4, width=5)
    assert len(os.listdir(tmp_path)) == 3 and all(ws.open(path).format == "warmstart" for path in tmp_path.iterdir())
    saved = ws.load(tmp_path / "last.ckpt", select="hyper_parameters.*")["hyper_parameters"]
    model = lightning_module()(width=saved["width"])
    ws.restore(model, tmp_path / "last.ckpt", at="state_dict")
    assert_same(model.state_dict(), weights)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_resume_from_lightnings_file_equals_its_own_and_one_from_ours_the_unbroken_job(dropout, tmp_path):
    ends = []
    for name, first, second in (("theirs", False, False), ("switched", False, True), ("ours", True, True)):
        lightning_job(tmp_path / name, plugin=first, epochs=2, dropout=dropout)
        ends.append(
            lightning_job(
                tmp_path / name, plugin=second, epochs=4, dropout=dropout, resume=tmp_path / name / "last.ckpt"
            )
        )
    assert_same(ends[1], ends[0])
    unbroken = lightning_job(tmp_path / "unbroken", plugin=False, epochs=4, dropout=dropout)
    assert_same(ends[2], unbroken)
    assert torch.equal(unbroken["net.0.weight"], ends[0]["net.0.weight"]) == (not dropout)


def test_fabric_saves_and_loads(path):
    fabric = lightning.Fabric(accelerator="cpu", plugins=ws.lightning.CheckpointIO())
    saved, live = (fabric.setup(torch.nn.Linear(2, 2)) for _ in range(2))
    fabric.save(path, {"model": saved, "step": 3})
    assert fabric.load(path, {"model": live}) == {"step": 3}
    assert_same(live.state_dict(), saved.state_dict())


def test_a_save_to_lightnings_link_leaves_the_older_checkpoint(tmp_path):
    plugin, older, last = ws.lightning.CheckpointIO(), tmp_path / "new/epoch=1.ckpt", tmp_path / "new/last.ckpt"
    plugin.save_checkpoint({"epoch": 1}, older)
    last.symlink_to(older)
    plugin.save_checkpoint({"epoch": 2}, last)
    plugin.teardown()
    assert [ws.load(path)["epoch"] for path in (older, last)] == [1, 2]
