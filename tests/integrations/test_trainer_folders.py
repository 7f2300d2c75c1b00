"""What other programs make of a Trainer's folders."""

import json
import os
import pickle
import shutil

import pytest
from integrations.jobs import transformers_job
from support import assert_same, cli, contents, flip, need

import warmstart as ws

transformers, safetensors = need("transformers"), need("safetensors.torch")


def with_experts(_):
    """Its weights have other names and shapes in memory than in its files."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_local_experts=3, vocab_size=50, **sizes)
    return transformers.MixtralForCausalLM(config)


def served(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in safetensors.load_file(file).items()}


@pytest.mark.parametrize("change", [lambda model: model, with_experts], ids=["tied", "experts"])
def test_a_server_finds_the_stock_trainers_tensors_and_we_resume_from_them(change, tmp_path_factory):
    ours, stock = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("stock")
    unbroken = transformers_job(stock, ours=False, steps=4, change=change)
    transformers_job(ours, steps=4, change=change)
    assert_same(*(sorted(served(folder / "checkpoint-4").items()) for folder in (ours, stock)))
    shutil.rmtree(ours / "checkpoint-4")
    assert_same(transformers_job(ours, steps=4, change=change), unbroken)


def test_the_stock_trainer_stops_instead_of_dropping_the_optimizer(tmp_path):
    transformers_job(tmp_path, steps=2)
    with pytest.raises(pickle.UnpicklingError):
        transformers_job(tmp_path, ours=False, steps=4)


@pytest.mark.parametrize("start", ["checkpoint-2", None], ids=["gone back", "run again"])
def test_the_checkpoints_of_an_abandoned_training_are_set_aside_for_every_reader(start, tmp_path):
    transformers_job(tmp_path, steps=8, save_total_limit=None)
    with pytest.warns(UserWarning, match="another history, which are now .*superseded-checkpoint-8"):
        options = {"save_total_limit": None, "learning_rate": 0.1, "start": bool(start) and str(tmp_path / start)}
        weights = transformers_job(tmp_path, steps=4, **options)
    assert transformers.trainer_utils.get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")
    assert_same(ws.load(tmp_path)["transformer.wte.weight"], weights["transformer.wte.weight"])
    assert {f"superseded-checkpoint-{step}" for step in (4, 6, 8)} <= set(os.listdir(tmp_path))


def test_a_trainer_does_not_save_beneath_an_abandoned_checkpoint_that_would_be_resumed(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError(1, "Operation not permitted")

    transformers_job(tmp_path, steps=6, save_total_limit=None)
    before = contents(tmp_path)
    monkeypatch.setattr("warmstart.stores.local.LocalPath.rename_folder", refuse)
    with pytest.raises(PermissionError, match="checkpoint-4 .* another history .* Move it away"):
        transformers_job(tmp_path, steps=4, start=str(tmp_path / "checkpoint-2"), save_total_limit=None)
    assert contents(tmp_path) == before


def test_what_an_earlier_release_left_of_an_abandoned_training_is_known_by_its_losses(tmp_path):
    options = {"save_total_limit": None, "logging_steps": 1}
    transformers_job(tmp_path, steps=6, **options)
    with pytest.warns(UserWarning, match="another history"):
        transformers_job(tmp_path, steps=4, start=str(tmp_path / "checkpoint-2"), **options, label_smoothing_factor=0.5)
    (tmp_path / "superseded-checkpoint-6").rename(tmp_path / "checkpoint-6")
    assert ws.open(tmp_path).details["step"] == 4
    with pytest.warns(UserWarning, match="another history"):
        transformers_job(tmp_path, steps=5, **options)
    assert {folder.name for folder in tmp_path.glob("checkpoint-*")} == {f"checkpoint-{n}" for n in (2, 4, 5)}


def test_a_stock_trainers_folder_that_holds_two_trainings_is_refused(tmp_path):
    options = {"ours": False, "save_total_limit": None, "logging_steps": 1, "start": False}
    transformers_job(tmp_path, steps=6, **options)
    assert ws.open(tmp_path).details["step"] == 6
    transformers_job(tmp_path, steps=4, learning_rate=0.1, **options)
    with pytest.raises(ws.FormatError, match="two trainings.*checkpoint-4.*checkpoint-6"):
        ws.load(tmp_path)


def test_the_trainers_limit_spares_the_newest_checkpoint_with_finite_weights(tmp_path):
    class BlowsUp(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 5:
                model.lm_head.weight.data.fill_(float("nan"))

    transformers_job(tmp_path, steps=10, callbacks=[BlowsUp()])
    assert {folder.name for folder in tmp_path.glob("checkpoint-*")} == {f"checkpoint-{n}" for n in (4, 8, 10)}


def test_a_mixin_in_the_wrong_order_is_an_error():
    with pytest.raises(TypeError, match="Put it first"):
        type("Mine", (transformers.Seq2SeqTrainer, ws.transformers.CheckpointMixin), {})


@pytest.mark.parametrize(("ours", "adapter"), [(True, False), (True, True), (False, True)])
def test_the_commands_understand_an_output_folder(ours, adapter, tmp_path):
    transformers_job(tmp_path, ours=ours, steps=4, adapter=adapter)
    assert [row["step"] for row in json.loads(cli("ls", tmp_path, "--json")[1])["steps"]] == [2, 4]
    assert ("lora_A" if adapter else "wte") in cli("inspect", tmp_path)[1]
    assert cli("diff", tmp_path, tmp_path / "checkpoint-4")[0] == 0
    assert cli("diff", tmp_path, tmp_path / "checkpoint-2")[0] == 1
    assert cli("verify", tmp_path)[0] == 0


def test_verify_notices_a_flipped_bit_in_every_file(tmp_path):
    transformers_job(tmp_path, steps=2)
    for file in (tmp_path / "checkpoint-2").iterdir():
        flip(file, -3, mask=1)
        status, *printed = cli("verify", tmp_path)
        assert status == 1 and "checkpoint-2" in "".join(printed), file
        flip(file, -3, mask=1)


def test_a_crash_while_pruning_leaves_no_half_of_a_checkpoint(tmp_path, monkeypatch):
    def remove_and_fail(file, **options):
        remove(file, **options)
        if str(file).endswith("/model.safetensors"):
            raise OSError("the power is cut")

    remove = os.unlink
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="cannot be removed.*power"):
        patch.setattr(os, "unlink", remove_and_fail)
        transformers_job(tmp_path, steps=6)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]
    transformers_job(tmp_path, steps=8)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-6", "checkpoint-8"]


def test_a_folder_in_the_first_releases_layout_resumes(tmp_path):
    unbroken, folder = transformers_job(tmp_path, steps=4), tmp_path / "checkpoint-2"
    shutil.rmtree(tmp_path / "checkpoint-4")
    state = ws.load(folder / "optimizer.warmstart") | ws.load(folder / "training_state.safetensors")
    ws.save(state, folder / "training_state.safetensors")
    checksums = json.loads((folder / "checksums.json").read_text())
    for name in ("optimizer.warmstart", "optimizer.pt", "scheduler.pt"):
        (folder / name).unlink()
        del checksums[name]
    (folder / "checksums.json").write_text(json.dumps(checksums))
    assert_same(transformers_job(tmp_path, steps=4), unbroken)


def test_a_callback_may_save_the_model_over_the_checkpoints_own(tmp_path):
    class Saver(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            model.save_pretrained(tmp_path / f"checkpoint-{state.global_step}")

    unbroken = transformers_job(tmp_path, steps=4, callbacks=[Saver()])
    shutil.rmtree(tmp_path / "checkpoint-4")
    assert_same(transformers_job(tmp_path, steps=4), unbroken)
    flip(tmp_path / "checkpoint-2/model.safetensors", -1)
    assert cli("verify", tmp_path)[0] == 1
