"""Each model of the zoo is exported as its own library saves it, and comes back from that folder."""

import copy
import dataclasses

import pytest
from support import need
from support.models import assert_same_folder, loaded, logits, run_of, trained

import warmstart as ws
from zoo import test_diffusers, test_peft, test_transformers
from zoo.harness import build, each_member, seed_everything

torch = need("torch")

pytestmark = [pytest.mark.usefixtures("offline"), pytest.mark.filterwarnings("error:warmstart")]

QUICK = (
    *(
        "/LlamaForCausalLM",
        "/MixtralForCausalLM",
        "/T5ForConditionalGeneration",
        "/MarianMTModel",
        "/SD3Transformer2DModel",
    ),
    *("/DetrForObjectDetection", "/LoRA-modules-to-save", "/DoRA", "/prefix-tuning"),
)
SHARD_BYTES = 10_000


def sample(members):
    return each_member([dataclasses.replace(member, quick=member.name.endswith(QUICK)) for member in members])


def outputs(member, model):
    """Give all the floats that the model computes from one batch."""
    seed_everything(7)
    with torch.no_grad():
        result = model.eval()(**member.build.args[1]())
    return [each for each in result.values() if isinstance(each, torch.Tensor)]


def assert_computes_as(member, model, original):
    ours, theirs = outputs(member, model), outputs(member, original)
    assert len(ours) == len(theirs) > 0 and all(map(torch.equal, ours, theirs))


def model_of(member):
    """What a class never stores must be as the class makes it."""
    model = build(member, 0).state["model"]
    for name in getattr(model, "_keys_to_ignore_on_save", None) or ():
        if name in model.state_dict() and "embed_positions" in name:
            model._init_weights(model.get_submodule(name.rpartition(".")[0]))
    return model


def on_meta(model):
    with torch.device("meta"):
        return (
            type(model).from_config(model.config)
            if hasattr(model, "from_config")
            else type(model)(copy.deepcopy(model.config))
        )


@sample([*test_transformers.MEMBERS, *test_diffusers.MEMBERS])
def test_a_models_export_is_its_own_folder_and_fills_it_on_meta(member, tmp_path):
    model = model_of(member)
    ws.export(run_of(model, tmp_path / "run"), tmp_path / "ours", shard_bytes=SHARD_BYTES)
    model.save_pretrained(tmp_path / "theirs", max_shard_size=SHARD_BYTES)
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    assert_computes_as(member, loaded(type(model), tmp_path / "ours"), model)

    copies = {name: tensor.clone() for name, tensor in model.state_dict().items()}  # with no record, and no tie
    torch.save({"step": 3, "net": copies}, tmp_path / "plain.pt")
    ws.export(tmp_path / "plain.pt", tmp_path / "by_base", base=tmp_path / "theirs", shard_bytes=SHARD_BYTES)
    assert_same_folder(tmp_path / "by_base", tmp_path / "theirs")

    assert_computes_as(member, ws.restore(on_meta(model), tmp_path / "theirs"), model)


def adapter_of(member):
    job = build(member, 0)
    for number in range(member.steps):
        job.step(number)
    return trained(job.state["model"]).eval()


@sample(test_peft.MEMBERS)
def test_an_adapters_export_is_its_own_folder(member, tmp_path):
    model = adapter_of(member)
    ws.export(run_of(model, tmp_path / "run"), tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


@sample([member for member in test_peft.MEMBERS if "-tuning" not in member.name or "LN" in member.name])
def test_a_merge_has_pefts_own_values(member, tmp_path):
    model = adapter_of(member)
    ws.export(run_of(model, tmp_path / "run"), tmp_path / "of_the_run", merge=True)
    model.save_pretrained(tmp_path / "adapter")
    copy.deepcopy(model).unload().save_pretrained(tmp_path / "base")
    expected = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "of_the_run", tmp_path / "theirs")
    if member.name != "peft/AdaLoRA-pruning":  # whose file has fewer ranks than its layers
        ws.export(tmp_path / "adapter", tmp_path / "of_the_folder", base=tmp_path / "base", merge=True)
        assert_same_folder(tmp_path / "of_the_folder", tmp_path / "theirs")
    merged = loaded(need("transformers").AutoModelForCausalLM, tmp_path / "of_the_run")
    assert torch.allclose(logits(merged), expected, atol=1e-5)
