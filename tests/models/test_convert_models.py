"""convert and average never leave a model broken, and diff tells when one is."""

import json
import os
import pathlib
import subprocess
import sys

import pytest
import torch
from support import cli, need
from support.commands import run
from support.models import adapted, loaded, logits, mixtral, run_of, tiny, unet

import warmstart as ws

transformers, diffusers, peft = need("transformers"), need("diffusers"), need("peft")
AUTO = transformers.AutoModelForCausalLM


def pipeline(seed=0):
    return diffusers.DDPMPipeline(unet(seed), diffusers.DDPMScheduler())


def adapter(seed=0):
    base = tiny()
    torch.manual_seed(seed)
    return adapted(base)


KINDS = {
    "transformers": (mixtral, lambda folder: loaded(AUTO, folder)),
    "diffusers": (unet, lambda folder: loaded(diffusers.UNet2DModel, folder)),
    "peft": (adapter, lambda folder: peft.PeftModel.from_pretrained(tiny(), folder)),
    "pipeline": (pipeline, diffusers.DDPMPipeline.from_pretrained),
}
CALLS = {
    "convert": lambda source, **options: ws.convert(source, "out/", dtype="float16", **options),
    "in shards": lambda source, **options: ws.convert(source, "out", dtype="float16", shard_bytes=9000, **options),
    "average": lambda source, **options: ws.average([source, source], "out/", dtype="float16", **options),
}


def assert_holds(model, expected):
    ours, theirs = (getattr(each, "unet", each).state_dict() for each in (model, expected))
    assert all(torch.equal(ours[name].half(), theirs[name].half()) for name in theirs)


@pytest.mark.filterwarnings("ignore:.*superseded")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_models_folder_stays_one_that_loads_even_over_an_older_one(kind, call):
    make, load = KINDS[kind]
    make().save_pretrained("source")
    pathlib.Path("source/tokenizer.json").write_text("{}")
    make(seed=1).save_pretrained("out")
    CALLS[call]("source")
    assert_holds(load("out"), make())
    assert os.path.exists("out/tokenizer.json") and ws.open("out").checksummed
    assert kind != "transformers" or load("out").dtype == torch.float16


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", ["transformers", "diffusers", "peft"])
def test_a_models_branch_gets_the_names_of_its_export(kind, call):
    make, load = KINDS[kind]
    CALLS[call](run_of(make(), "run"), at="model")
    ws.export("run", "exported", dtype="float16")
    assert_holds(load("out"), make())
    assert cli("diff", "out", "exported")[0] == 0


def test_a_file_of_a_tied_model_serves_both_load_state_dict_and_its_library():
    model = tiny(tie_word_embeddings=True)
    model.save_pretrained("out")
    ws.convert(run_of(model, "run"), "out/model.safetensors", at="model", dtype="float16")
    fresh = tiny(seed=1, tie_word_embeddings=True)
    fresh.load_state_dict(ws.load("out/model.safetensors"))
    assert_holds(fresh, model)
    assert_holds(loaded(AUTO, "out"), model)
    assert "lm_head.weight" not in need("safetensors.torch").load_file("out/model.safetensors")
    assert cli("diff", "run", "out", "--dtype", "float16")[0] == 0


@pytest.mark.filterwarnings("ignore:.*superseded")
@pytest.mark.parametrize("kind", ["transformers", "diffusers"])
def test_bare_tensors_become_the_weights_of_the_folder_that_they_go_to(kind):
    make, load = KINDS[kind]
    make(seed=1).bfloat16().save_pretrained("out")
    torch.save(make().state_dict(), "plain.pt")
    ws.convert("plain.pt", "out/", dtype="float16")
    assert_holds(load("out"), make())


def test_a_torch_file_keeps_the_names_that_load_state_dict_needs():
    ws.convert(run_of(mixtral(), "run"), "model.pt", at="model")
    model = mixtral(seed=1)
    model.load_state_dict(torch.load("model.pt"))
    assert torch.equal(logits(model), logits(mixtral()))


def test_model_means_the_whole_of_a_model_that_is_stored_alone():
    tiny().save_pretrained("folder")
    ws.save(tiny(), "file")
    for source in ("folder", "file"):
        ws.convert(source, "out/", at="model")
        assert torch.equal(logits(loaded(AUTO, "out")), logits(tiny()))


@pytest.mark.parametrize(
    ("source", "options", "lost"),
    [
        ("folder", {"at": "model.layers"}, "lm_head.weight"),
        ("folder", {"exclude": "lm_head"}, "lm_head.weight"),
        ("folder", {"rename": {"model.norm": "norm"}}, "model.norm.weight"),
        ("bare.pt", {"at": "model"}, "lm_head.weight"),
        ("run", {"at": "model.model"}, "model.lm_head.weight"),
    ],
)
def test_part_of_a_model_goes_only_to_a_file_that_does_not_pass_for_it(source, options, lost):
    tiny().save_pretrained("folder")
    run_of(tiny(), "run")
    torch.save(tiny().state_dict(), "bare.pt")
    for target in ("out/", "out/model.safetensors"):
        with pytest.raises(ws.MismatchError, match=f"lose.* {lost}"):
            ws.convert(source, target, **options)
    assert not os.path.exists("out")
    ws.convert(source, "part.safetensors", **options)


def test_a_leftover_may_be_dropped_from_a_models_folder():
    tiny().save_pretrained("folder")
    state = ws.load("folder") | {"stray": torch.ones(1)}
    need("safetensors.torch").save_file(state, "folder/model.safetensors", {"format": "pt"})
    ws.convert("folder", "out/", exclude="stray")
    assert torch.equal(logits(loaded(AUTO, "out")), logits(tiny()))


def test_a_quantized_folder_loads_after_convert_and_export():
    settings = transformers.TorchAoConfig(need("torchao.quantization").Int8WeightOnlyConfig(version=2))
    tiny().save_pretrained("base")
    AUTO.from_pretrained("base", quantization_config=settings).save_pretrained("int8")
    ws.convert("int8", "converted/")
    ws.export("int8", "exported", shard_bytes=9000)
    for folder in ("converted", "exported"):
        assert torch.equal(logits(AUTO.from_pretrained(folder)), logits(AUTO.from_pretrained("int8")))


def test_a_branch_leaves_the_sources_metadata_behind():
    ws.save({"model": {"w": torch.ones(2)}}, "source", metadata={"argv": "private"})
    ws.convert("source", "branch", at="model", metadata={"license": "mit"})
    ws.convert("source", "whole")
    assert [ws.open(name).metadata for name in ("branch", "whole")] == [{"license": "mit"}, {"argv": "private"}]


def test_a_compiled_model_that_was_saved_alone_loses_its_wrappers():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    ws.save(torch.compile(torch.nn.DataParallel(model)), "source")
    ws.convert("source", "out")
    assert list(ws.load("out")) == list(model.state_dict()) and cli("diff", "source", "out")[0] == 0


@pytest.mark.parametrize("command", [["convert", "a"], ["average", "a", "a"]])
def test_no_checkpoint_is_written_to_a_terminal(command):
    ws.save({"w": torch.ones(2)}, "a")
    ours, theirs = need("pty").openpty()
    done = subprocess.run([sys.executable, "-m", "warmstart", *command, "-"], stdout=theirs, stderr=subprocess.PIPE)
    os.write(theirs, b"nothing")
    assert done.returncode == 2 and b"terminal" in done.stderr and os.read(ours, 99) == b"nothing"
    os.close(ours)
    os.close(theirs)


def edit_config(name, **settings):
    def edit(folder):
        path = pathlib.Path(folder, name)
        path.write_text(json.dumps(json.loads(path.read_text() if path.exists() else "{}") | settings))

    return edit


def edit_weights(change):
    def edit(folder):
        state = ws.load(folder)
        change(state)
        need("safetensors.torch").save_file(state, f"{folder}/model.safetensors")

    return edit


EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w1.weight"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (edit_config("config.json", rms_norm_eps=0.1), "config.json.rms_norm_eps"),
        (edit_config("config.json", dtype="float16"), "config.json.dtype"),
        (edit_config("generation_config.json", eos_token_id=9), "generation_config.json.eos_token_id"),
        (edit_config("adapter_config.json", r=2), "adapter_config.json"),
        (edit_weights(lambda state: state.pop("lm_head.weight")), "lm_head.weight"),
        (edit_weights(lambda state: state[EXPERT.format(2)].copy_(state[EXPERT.format(3)])), EXPERT.format(2)),
        (edit_weights(lambda state: state["model.norm.weight"].view(torch.int16)[0].add_(1)), "model.norm.weight"),
    ],
)
def test_diff_names_what_is_wrong_with_a_release(edit, named):
    ws.export(run_of(mixtral(), "run", step=3), "release", dtype="bfloat16")
    assert "the model in run" in run("diff", "run", "release", "--dtype", "bfloat16")
    edit("release")
    for at in ([], ["--at", "model"]):
        _, line, _ = cli("diff", "run", "release", "--dtype", "bfloat16", *at)[1].splitlines()
        assert line.startswith(named)
    mixtral().save_pretrained("folder")
    line, _ = cli("diff", "folder", "release", "--dtype", "bfloat16")[1].splitlines()
    assert line.startswith(named)


@pytest.mark.parametrize("other", [{}, {"step": True}, {"step": 1, "epoch": None}])
def test_same_means_every_plain_value(other):
    ws.save({"w": torch.ones(1), "step": 1}, "a")
    ws.save({"w": torch.ones(1), **other}, "b")
    assert cli("diff", "a", "b")[0] == cli("diff", "b", "a")[0] == 1


def test_diff_passes_over_the_second_name_of_a_tie_and_not_of_a_copy():
    weight = torch.ones(2)
    for name, state in {"one": {}, "tied": {"head": weight}, "copied": {"head": weight.clone()}}.items():
        ws.save({"embed": weight, **state}, name)
    assert [cli("diff", *pair)[0] for pair in (("one", "tied"), ("tied", "one"), ("one", "copied"))] == [0, 0, 1]


def test_a_release_with_a_wrappers_names_is_not_the_model():
    ws.export(run_of(tiny(), "run"), "release")
    edit_weights(lambda state: state.update({f"_orig_mod.{name}": state.pop(name) for name in list(state)}))("release")
    assert cli("diff", "run", "release")[0] == cli("diff", "run", "release", "--at", "model")[0] == 1
