import os
import shutil

import pytest
from integrations.jobs import transformers_job
from support import assert_same, flip, need

import warmstart as ws
from warmstart.integrations import trainer_ranks
from warmstart.series import names, sealed, verifying

transformers = need("transformers")


def test_checkpoints_have_no_pickle_and_from_pretrained_loads_them(tmp_path):
    weights = transformers_job(tmp_path, steps=6)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-4", "checkpoint-6"]
    assert not [path for path in tmp_path.glob("*/*") if path.read_bytes().startswith((b"PK", b"\x80"))]
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6").state_dict(), weights)


@pytest.mark.parametrize(
    ("ours", "damage"),
    [
        (True, lambda folder: flip(folder / "training_state.safetensors", -1)),
        (True, lambda folder: flip(folder / "optimizer.warmstart", -1)),
        (True, lambda folder: flip(folder / "config.json", 9)),
        (False, lambda folder: (folder / "trainer_state.json").unlink()),
        (False, lambda folder: os.truncate(folder / "optimizer.pt", 999)),
    ],
)
def test_resuming_passes_over_a_damaged_or_half_written_checkpoint(ours, damage, tmp_path):
    unbroken = transformers_job(tmp_path, ours=ours, steps=6)
    damage(tmp_path / "checkpoint-6")
    with pytest.warns(UserWarning, match="passed over checkpoint-6"):
        assert_same(transformers_job(tmp_path, steps=6), unbroken)
    assert (tmp_path / "damaged-checkpoint-6").exists()


def test_resuming_takes_the_weights_and_the_optimizer_from_the_read_that_checked_them(tmp_path, monkeypatch):
    def find_and_then_spoil(*args):
        folder = newest_sound(*args)
        for name in (names.WEIGHTS, names.OPTIMIZER):
            file = folder / name
            header_bytes = 8 + int.from_bytes(file.read_bytes()[:8], "little")
            flip(file, header_bytes + 3)
        return folder

    unbroken, newest_sound = transformers_job(tmp_path, steps=6), trainer_ranks.TrainerRanks.newest_sound
    shutil.rmtree(tmp_path / "checkpoint-6")
    monkeypatch.setattr(trainer_ranks.TrainerRanks, "newest_sound", find_and_then_spoil)
    assert_same(transformers_job(tmp_path, steps=6), unbroken)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "rmsprop"])
def test_resuming_in_another_dtype_gives_the_stock_trainers_weights(optim, tmp_path_factory):
    results = []
    for ours in (True, False):
        transformers_job(folder := tmp_path_factory.mktemp("job"), ours=ours, steps=4, optim=optim)
        shutil.rmtree(folder / "checkpoint-4")
        results.append(transformers_job(folder, ours=ours, steps=4, optim=optim, change=lambda model: model.bfloat16()))
    assert_same(*results)


def test_an_optimizer_that_does_not_fit_says_that_the_weights_are_in(tmp_path):
    def with_a_gate(model):
        model.transformer.gate = need("torch").nn.Linear(1, 1)
        return model

    transformers_job(tmp_path, steps=2)
    with pytest.raises(ws.MismatchError, match="does not fit this Trainer's optimizer, in .+already has"):
        transformers_job(tmp_path, steps=4, change=with_a_gate)


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    weights = transformers_job(tmp_path, steps=8, **options)
    assert_same(dict(weights), dict(ws.load(tmp_path / "checkpoint-2")))


def test_an_adapter_resumes_and_peft_loads_it(tmp_path):
    peft = need("peft")
    unbroken = transformers_job(tmp_path, steps=6, adapter=True)
    flip(tmp_path / "checkpoint-6/adapter_model.safetensors", -1)
    with pytest.warns(UserWarning, match="passed over checkpoint-6"):
        assert_same(transformers_job(tmp_path, steps=6, adapter=True), unbroken)
    saved = peft.load_peft_weights(tmp_path / "checkpoint-6", "cpu")
    assert len(saved) == 2
    for name, tensor in saved.items():
        assert_same(tensor, unbroken[name.replace(".weight", ".default.weight")])


def test_a_file_that_a_callback_puts_in_a_checkpoint_stays_there(tmp_path):
    sealed.begin(draft := tmp_path / "draft")
    (draft / names.TRAINER_STATE).write_text("{}")
    (tmp_path / "checkpoint-4").mkdir()
    (tmp_path / "checkpoint-4/notes.txt").write_text("mine")
    sealed.seal(draft, [])
    sealed.commit(draft, tmp_path / "checkpoint-4")
    assert verifying.verify(tmp_path / "checkpoint-4").files == 1
    assert os.listdir(tmp_path) == ["checkpoint-4"] and (tmp_path / "checkpoint-4/notes.txt").read_text() == "mine"
