"""export, from every kind of source, against the model's own save_pretrained."""

import copy
import json
import os
import pathlib
import shutil

import pytest
import torch
from support import cli, flip, need, python
from support.models import adapted, assert_same_folder, contents, loaded, logits, mixtral, run_of, tiny, trained, unet

import warmstart as ws

transformers = need("transformers")
AUTO = transformers.AutoModelForCausalLM
MODELS = {"tied": lambda seed=0: tiny(seed=seed, tie_word_embeddings=True), "mixture": mixtral}


def a_run(model):
    return run_of(model, "source", optim=torch.optim.AdamW(model.parameters()), step=3)


def a_wrapped_run(model):
    model = copy.deepcopy(model)
    model.model.layers[0] = need("torch.distributed.algorithms._checkpoint.checkpoint_wrapper").checkpoint_wrapper(
        model.model.layers[0]
    )
    return run_of(torch.compile(torch.nn.DataParallel(model)), "source")


def a_feed(model):
    with ws.Publisher("source", other := copy.deepcopy(model)) as publisher:
        trained(other)
        publisher.publish(1)
        other.load_state_dict(model.state_dict())
        publisher.publish(2)
    return "source"


def an_average(model):
    ws.average([a_run(model)] * 2, "mean.safetensors", at="model")
    return "mean.safetensors"


def a_file(model):
    ws.save(model, "source", metadata={"argv": "--key PRIVATE"}, compress=True)
    return "source"


def a_dcp_folder(model):
    need("torch.distributed.checkpoint").save({"app": {"model": model.state_dict(), "step": 1}}, checkpoint_id="source")
    return "source"


def a_lightning_file(model):
    torch.save({"state_dict": torch.nn.ModuleDict({"model": model}).state_dict(), "epoch": 1}, "last.ckpt")
    return "last.ckpt"


def a_ddp_state_dict(model):
    torch.save(torch.nn.DataParallel(model).state_dict(), "source.pt")
    return "source.pt"


def an_accelerate_folder(model):
    os.mkdir("source")
    need("safetensors.torch").save_model(model, "source/model.safetensors")
    torch.save({}, "source/random_states_0.pkl")
    return "source"


def a_trainers_folder(model, kind=transformers.Trainer):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments("source", max_steps=1, save_steps=1, learning_rate=0, **quiet)
    kind(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}]).train()
    pathlib.Path("source/checkpoint-1/args.json").write_text('{"key": "PRIVATE"}')
    return "source"


WITH_A_CONFIG = [a_run, a_wrapped_run, a_feed, an_average, a_file, a_trainers_folder]
WITH_A_CONFIG.append(
    pytest.param(lambda model: a_trainers_folder(model, ws.transformers.Trainer), id="our_trainers_folder")
)
WITHOUT_ONE = [a_dcp_folder, a_lightning_file, a_ddp_state_dict, an_accelerate_folder]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("save", [*WITH_A_CONFIG, *WITHOUT_ONE])
def test_any_source_gives_the_models_own_folder_and_diff_signs_it_off(save, kind):
    model = MODELS[kind]()
    source, base = save(model), None
    if save in WITHOUT_ONE:
        with pytest.raises(ws.MismatchError, match="Pass `base`"):
            ws.export(source, "ours")
        MODELS[kind](seed=1).save_pretrained(base := "base")
    ws.export(source, "ours", base=base, dtype="bfloat16")
    model.to(torch.bfloat16).save_pretrained("theirs")
    assert_same_folder("ours", "theirs")
    assert cli("diff", source, "ours", "--dtype", "bfloat16")[0] == cli("diff", "ours", source, "--rtol", 0.01)[0] == 0
    assert cli("diff", source, "ours")[0] == 1


def test_a_loaded_model_is_stored_by_the_rules_that_its_files_needed():
    model = tiny("BertForMaskedLM")
    model.config.save_pretrained("base")
    state = {name.replace("Norm.weight", "Norm.gamma"): each.clone() for name, each in model.state_dict().items()}
    need("safetensors.torch").save_file(state, "base/model.safetensors", {"format": "pt"})
    model = type(model).from_pretrained("base")
    ws.export(run_of(model, "run"), "ours")
    model.save_pretrained("theirs")
    assert_same_folder("ours", "theirs")
    assert any("gamma" in name for name in contents("ours"))


def test_the_config_is_that_of_the_step():
    model = tiny()
    with ws.Run("run", {"model": model}) as run:
        run.save(1)
        model.resize_token_embeddings(70, mean_resizing=False)
        model.generation_config.eos_token_id = [2, 69]
        run.save(2)
    ws.export("run", "ours")
    model.save_pretrained("theirs")
    assert_same_folder("ours", "theirs")
    assert cli("export", "run", "earlier", "--step", 1)[0] == 0 and loaded(AUTO, "earlier").config.vocab_size == 64


def test_layers_that_the_library_keeps_in_float32_stay_so():
    tiny("T5ForConditionalGeneration", d_ff=8, d_kv=4, decoder_start_token_id=0).save_pretrained("base")
    kind = transformers.T5ForConditionalGeneration
    kind.from_pretrained("base", dtype=torch.float16).save_pretrained("theirs")
    for source in (run_of(kind.from_pretrained("base"), "run"), "base"):
        ws.export(source, "ours", dtype="float16")
        assert_same_folder("ours", "theirs")


class Classifier(transformers.LlamaPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.model, self.head = transformers.LlamaModel(config), torch.nn.Linear(16, 2)
        self.post_init()


class WiderMixtral(transformers.MixtralForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.value_head = torch.nn.Linear(16, 1)


@pytest.mark.parametrize("make", [lambda: Classifier(tiny().config), lambda: WiderMixtral(mixtral().config)])
def test_a_class_of_the_users_is_exported_as_it_would_save_itself(make):
    model = make()
    ws.export(run_of(model, "run"), "ours")
    model.save_pretrained("theirs")
    assert_same_folder("ours", "theirs")


def test_a_plain_model_needs_neither_its_library_nor_torch():
    model = tiny(tie_word_embeddings=True)
    run_of(model, "run")
    without_them = "import sys; sys.modules.update(torch=None, transformers=None); import warmstart as ws"
    python(f"{without_them}; ws.export('run', 'ours')", cwd=".")
    model.save_pretrained("theirs")
    assert_same_folder("ours", "theirs")


def test_weights_that_nothing_has_recorded_are_not_exported_unchecked():
    tiny().save_pretrained("base")
    torch.save({"state_dict": torch.nn.ModuleDict({"net": tiny()}).state_dict()}, "plain.pt")
    without_it = "import sys; sys.modules.update(transformers=None); import warmstart as ws"
    done = python(f"{without_it}; ws.export('plain.pt', 'ours', base='base')", cwd=".", check=False)
    assert "this needs transformers" in done.stderr and not os.path.exists("ours")


def test_a_model_with_its_own_code_is_found_inside_a_module_by_the_names_of_its_base():
    tiny().save_pretrained("base")
    pathlib.Path("base/config.json").write_text(json.dumps({"model_type": "mine", "architectures": ["Mine"]}))
    model = tiny(seed=1)
    torch.save({"state_dict": torch.nn.ModuleDict({"net": model}).state_dict()}, "plain.pt")
    ws.export("plain.pt", "ours", base="base")
    assert model.state_dict().keys() == (found := ws.load("ours", framework="torch")).keys()
    assert torch.equal(found["lm_head.weight"], model.lm_head.weight)


def test_of_several_models_one_must_be_named():
    model = tiny()
    average = trained(torch.optim.swa_utils.AveragedModel(model))
    run_of(model, "run", ema=average, again=model)
    with pytest.raises(ws.MismatchError, match="several models: model, ema"):
        ws.export("run", "ours")
    model.save_pretrained("theirs")
    assert "several models" in cli("diff", "run", "theirs")[2] and cli("diff", "run", "theirs", "--at", "model")[0] == 0
    for at, expected in (("model", model), ("ema", average.module)):
        ws.export("run", "ours", at=at)
        assert torch.equal(logits(loaded(AUTO, "ours")), logits(expected))
    torch.save({"model": model.state_dict(), "ema": average.module.state_dict()}, "plain.pt")
    with pytest.raises(ws.MismatchError, match="several models: model, ema"):
        ws.export("plain.pt", "other", base="ours")


def test_a_head_around_the_model_is_never_dropped_in_silence():
    model = torch.nn.ModuleDict({"backbone": tiny(), "reward": torch.nn.Linear(16, 1)})
    for at in (None, "model"):
        with pytest.raises(ws.MismatchError, match=r"also has reward\.weight.*at='model\.backbone'"):
            ws.export(run_of(model, f"run-{at}"), "ours", at=at)
    ws.export("run-None", "ours", at="model.backbone")
    assert torch.equal(logits(loaded(AUTO, "ours")), logits(model.backbone))
    torch.save({"state_dict": model.state_dict()}, "plain.pt")
    with pytest.raises(ws.MismatchError, match=r"also has reward\.weight.*at='state_dict\.backbone'"):
        ws.export("plain.pt", "other", base="ours")


def test_only_what_the_class_does_not_need_can_be_excluded():
    model = tiny()
    model.probe = torch.nn.Linear(2, 2)
    ws.export(run_of(model, "run"), "ours", exclude="probe")
    assert torch.equal(logits(loaded(AUTO, "ours")), logits(model))
    for source in ("run", "ours"):
        with pytest.raises(ws.MismatchError, match=r"lacks lm_head\.weight"):
            ws.export(source, "other", exclude=["probe", "lm_head"])


def test_a_config_without_a_class_gets_the_one_that_fits():
    model = tiny("LlamaForSequenceClassification", pad_token_id=0)
    model.config.save_pretrained("base")
    torch.save({"model": model.state_dict()}, "plain.pt")
    ws.export("plain.pt", "ours", base="base")
    model.save_pretrained("theirs")
    assert_same_folder("ours", "theirs")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda state: state.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda state: state.update({"v_head.weight": torch.ones(2)}), "has v_head.weight"),
        (lambda state: state.update({"lm_head.weight": torch.ones(70, 16)}), r"lm_head.weight is \(70, 16\)"),
    ],
)
def test_weights_that_are_not_the_configs_are_refused(change, words):
    model = tiny()
    model.save_pretrained("base")
    ws.save(model, "recorded")
    for state in (dict(model.state_dict()), ws.load("recorded")):
        change(state)
        ws.save({"model": state}, "changed")
        with pytest.raises(ws.MismatchError, match=words):
            ws.export("changed", "ours", base="base")
        assert not os.path.exists("ours")


def test_a_tie_that_training_undid_is_undone_in_the_config():
    model = tiny(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    ws.export(run_of(model, "run"), "ours")
    assert contents("ours")["config.json:tie_word_embeddings"] is False
    assert torch.equal(logits(loaded(AUTO, "ours")), logits(model))


def test_the_base_gives_its_small_files_and_none_of_its_weights():
    model = tiny()
    tiny(seed=1).save_pretrained("base", max_shard_size=9000)
    taken = ["tokenizer.json", "chat_template.jinja", "LICENSE", "README.txt", "1_Pooling/config.json", "modeling_x.py"]
    for name in [
        *taken,
        "pytorch_model.bin",
        "onnx/model.onnx",
        "optimizer.pt",
        ".env",
        "model.gguf",
        "train.log",
        "secrets.json",
        "train.jsonl",
        "train.py",
    ]:
        pathlib.Path("base", name).parent.mkdir(exist_ok=True)
        pathlib.Path("base", name).write_text("{}")
    model.generation_config.max_length = 99
    ws.export(run_of(model, "run"), "ours", base="base")
    model.save_pretrained("theirs")
    for name in taken:
        pathlib.Path("theirs", name).parent.mkdir(exist_ok=True)
        shutil.copy(f"base/{name}", f"theirs/{name}")
    assert_same_folder("ours", "theirs")


def put(folder, **files):
    for name, text in files.items():
        os.makedirs(folder, exist_ok=True)
        pathlib.Path(folder, name.replace("_json", ".json").replace("_jinja", ".jinja")).write_text(text)


def tokenizer_in(folder):
    return {
        path.name: path.read_text() for path in pathlib.Path(folder).iterdir() if path.name.startswith(("tok", "chat"))
    }


@pytest.mark.parametrize("place", ["run", "ours"])
def test_a_tokenizer_of_the_users_comes_before_the_bases(place):
    tiny().save_pretrained("base")
    put("base", tokenizer_json="base", chat_template_jinja="base")
    run_of(tiny(vocab_size=70), "run")
    put(place, tokenizer_json="mine")
    for source in ("run", "run/step-000001"):
        ws.export(source, "ours", base="base")
        assert tokenizer_in("ours") == {"tokenizer.json": "mine"}


def test_the_bases_tokenizer_is_not_taken_for_another_vocabulary():
    tiny().save_pretrained("base")
    put("base", tokenizer_json="base")
    with pytest.raises(ws.MismatchError, match=r"has 70 tokens.*which has 64"):
        ws.export(run_of(tiny(vocab_size=70), "run"), "ours", base="base")
    assert not os.path.exists("ours")
    put("ours", tokenizer_json="mine")
    for _ in range(2):
        ws.export("run", "ours", base="base")
        assert tokenizer_in("ours") == {"tokenizer.json": "mine"}


def test_an_earlier_exports_tokenizer_is_never_mixed_in_or_lost():
    put("first", tokenizer_json="first", chat_template_jinja="first")
    put("second", tokenizer_json="second")
    ws.export(run_of(tiny(), "run"), "ours", base="first")
    with pytest.warns(UserWarning, match="another tokenizer"):
        ws.export("run", "ours", base="second")
    aside = dict.fromkeys(["tokenizer.json.superseded", "chat_template.jinja.superseded"], "first")
    assert tokenizer_in("ours") == {"tokenizer.json": "second", **aside}
    with pytest.warns(UserWarning, match="another tokenizer"):
        ws.export(run_of(tiny("GPT2LMHeadModel"), "other"), "ours")
    assert "tokenizer.json" not in tokenizer_in("ours")


def test_only_a_models_usual_files_come_from_beside_the_checkpoint():
    tiny().save_pretrained("source")
    put("source", tokenizer_json="{}", notes="private", args_json="{}")
    ws.export("source", "ours")
    assert sorted(os.listdir("ours")) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
    ]


def test_a_plain_copy_of_the_weights_takes_the_recorded_config():
    average = trained(tiny())
    ws.export(run_of(tiny(), "run", ema=dict(average.state_dict())), "ours", at="ema")
    assert torch.equal(logits(loaded(AUTO, "ours")), logits(average))


def test_of_accelerates_models_one_must_be_named():
    tiny().save_pretrained("base")
    shutil.copy(f"{an_accelerate_folder(tiny(seed=1))}/model.safetensors", "source/model_1.safetensors")
    with pytest.raises(ws.MismatchError, match=r"several models: model\.safetensors, model_1"):
        ws.export("source", "ours", base="base")
    ws.export("source/model_1.safetensors", "ours", base="base")


def test_a_token_in_a_config_is_not_recorded_and_a_config_never_fails_a_save():
    model = tiny(use_auth_token="hf_" + "a1" * 17, label2id={"PASSWORD": 0}, id2label={0: "PASSWORD"})
    ws.export(run_of(model, "run"), "ours")
    assert not any(b"hf_a1" in each.read_bytes() for each in pathlib.Path().rglob("*") if each.is_file())
    assert contents("ours")["config.json:label2id"] == {"PASSWORD": 0}
    model.config.hook = object()
    assert ws.load(run_of(model, "odd"))["model"].keys() == model.state_dict().keys()


def test_a_config_runs_no_code_and_builds_no_giant():
    model = tiny()
    torch.save(model.state_dict(), "plain.pt")
    model.save_pretrained("base")
    config = json.loads(pathlib.Path("base/config.json").read_text())
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "nobody/kernels")
    pathlib.Path("base/config.json").write_text(json.dumps(config | kernels), encoding="utf-8-sig")
    ws.export("plain.pt", "ours", base="base")
    pathlib.Path("base/config.json").write_text(json.dumps(config | {"num_hidden_layers": 10**5}))
    with pytest.raises(ws.LimitError, match="far larger model"):
        ws.export("plain.pt", "giant", base="base")
    pathlib.Path("base/config.json").write_text("{,")
    with pytest.raises(ws.FormatError, match=r"base/config\.json"):
        ws.export("plain.pt", "broken", base="base")


def test_an_export_leaves_the_jobs_random_state_alone():
    source = run_of(mixtral(), "run")
    before = torch.get_rng_state()
    ws.export(source, "ours")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("earlier", [None, 9000])
@pytest.mark.parametrize("later", [None, 9000, 20_000])
def test_an_export_replaces_an_earlier_one_whole(earlier, later, root):
    ws.export(run_of(tiny(seed=1), "old"), f"{root}/ours", shard_bytes=earlier)
    ws.export(run_of(tiny(), "new"), f"{root}/ours", shard_bytes=later)
    ws.export("new", "fresh", shard_bytes=later)
    from warmstart.stores.locate import place_of

    assert sorted(place_of(f"{root}/ours").entries()) == sorted(os.listdir("fresh"))
    assert cli("diff", "new", f"{root}/ours")[0] == 0


def test_other_tools_weights_and_the_source_itself_are_only_set_aside():
    tiny(seed=1).save_pretrained("ours", max_shard_size=9000)
    pathlib.Path("ours/adapter_config.json").write_text("{}")
    before = {name for name in os.listdir("ours") if name != "generation_config.json"}
    with pytest.warns(UserWarning, match="superseded"):
        ws.export(run_of(tiny(), "run"), "ours")
    assert {f"{name}.superseded" for name in before} < set(os.listdir("ours"))
    assert torch.equal(logits(loaded(AUTO, "ours")), logits(tiny()))
    with pytest.warns(UserWarning, match=r"model\.safetensors\.superseded"):
        ws.export("ours", "ours", dtype="float16")
    with pytest.raises(ws.UnsupportedError, match="may resume from"):
        ws.export("run", "run/step-000001")


@pytest.mark.parametrize("trouble", ["overflow", "damage"])
def test_a_failed_export_changes_nothing(trouble):
    model = tiny()
    ws.export(run_of(model, "old"), "ours", shard_bytes=9000)
    before = contents("ours")
    model.lm_head.weight.data[0, 0] = 1e6 if trouble == "overflow" else 1
    ws.save(trained(model), "new")
    if trouble == "damage":
        flip("new", -1)
    for target in ("ours", "fresh"):
        with pytest.raises(ws.MismatchError if trouble == "overflow" else ws.CorruptError):
            ws.export("new", target, dtype="float16", shard_bytes=9000)
    assert contents("ours") == before and not os.path.exists("fresh")


def test_an_export_into_its_own_run_leaves_the_run_usable():
    model = tiny()
    ws.export(run_of(model, "run"), "run", dtype="bfloat16")
    with ws.Run("run", {"model": trained(model)}) as run:
        assert run.resume() == 1
        run.save(2)
    assert ws.open("run").details["step"] == 2


@pytest.mark.parametrize("merges", [(True, False), (False, True)])
def test_an_adapter_and_its_merge_never_share_a_folder(merges):
    model = adapted(tiny())
    ws.export(run_of(model, "run"), "ours", merge=merges[0])
    with pytest.warns(UserWarning, match="superseded"):
        ws.export("run", "ours", merge=merges[1])
    ws.export("run", "fresh", merge=merges[1])
    left = {name for name in os.listdir("ours") if not name.endswith(".superseded")}
    assert left - {"generation_config.json"} == set(os.listdir("fresh")) - {"generation_config.json"}


def test_an_adapters_name_never_leads_out_of_the_target():
    state = ws.load(run_of(adapted(tiny()), "run"))["model"]
    entry = state._metadata[""]
    entry["warmstart.model"] = entry["warmstart.model"].replace('"default"', '"../outside"')
    ws.save(state, "edited")
    with pytest.raises(ws.Error):
        ws.export("edited", "ours")
    assert not os.path.exists("outside")


def pipeline(seed=0):
    diffusers = need("diffusers")
    return diffusers.DDPMPipeline(unet(seed), diffusers.DDPMScheduler())


def test_a_model_takes_its_place_in_the_pipeline_that_it_came_from():
    pipeline(seed=1).save_pretrained("base")
    pipeline().save_pretrained("theirs")
    torch.save({"net": unet().state_dict()}, "plain.pt")
    for source in (run_of(unet(), "run"), "plain.pt", "theirs"):
        ws.export(source, "ours", base="base")
        assert_same_folder("ours", "theirs")
    assert cli("diff", "run", "ours")[0] == 0 and cli("diff", "run", "base")[0] == 1


def test_all_the_trained_parts_of_a_pipeline_go_into_it():
    def parts(seed):
        torch.manual_seed(seed)
        return {"vqvae": need("diffusers").VQModel(block_out_channels=(8,), norm_num_groups=4), "unet": unet(seed)}

    def save(seed, folder):
        need("diffusers").LDMPipeline(**parts(seed), scheduler=pipeline().scheduler).save_pretrained(folder)

    save(1, "base")
    save(0, "theirs")
    ws.save(parts(0), "source")
    for at in (None, "unet", "vqvae"):
        ws.export("source", "ours", base="base", at=at)
        assert_same_folder("ours", "theirs")
