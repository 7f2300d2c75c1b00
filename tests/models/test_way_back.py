"""restore, from the folders that a model's own class writes."""

import copy

import pytest
import torch
from support import assert_same, cli, flip, need
from support.models import adapted, logits, mixtral, run_of, tiny, trained, unet

import warmstart as ws

transformers, peft = need("transformers"), need("peft")
save_file = need("safetensors.torch").save_file

WRAPPINGS = {
    "bare": lambda model: (model, {}),
    "compiled in parallel": lambda model: (torch.compile(torch.nn.DataParallel(model)), {}),
    "in a state": lambda model: ({"net": model}, {"rename": {"": "net"}}),
    "in a module": lambda model: (torch.nn.ModuleDict({"net": model}), {"rename": {"": "net"}}),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_fused_experts_are_filled_from_their_own_folder(wrapping, device):
    mixtral().save_pretrained("folder", max_shard_size=9000)
    with torch.device(device):
        model = mixtral(seed=1)
    state, options = WRAPPINGS[wrapping](model)
    assert ws.match(state, "folder", **options).fits
    ws.restore(state, "folder", **options)
    assert torch.equal(logits(model), logits(mixtral()))


def test_fused_experts_are_cast_and_checked():
    ws.convert(run_of(mixtral(), "run"), "file.safetensors", at="model")
    model = ws.restore(mixtral(seed=1).bfloat16(), "file.safetensors", cast=True)
    assert_same(dict(model.state_dict()), dict(mixtral().bfloat16().state_dict()))
    flip("file.safetensors", -20_000)
    with pytest.raises(ws.CorruptError):
        ws.restore(mixtral(), "file.safetensors")


@pytest.mark.parametrize("lost", ["experts.3.w1", "experts.1.w2", "experts.0."])
def test_a_folder_that_lacks_an_expert_is_a_mismatch(lost):
    mixtral().save_pretrained("folder")
    ws.convert("folder", "less.safetensors", exclude=f"*.1.block_sparse_moe.{lost}*")
    model = mixtral(seed=1)
    with pytest.raises(ws.MismatchError, match=r"layers\.1\.mlp\.experts"):
        ws.restore(model, "less.safetensors")
    assert torch.equal(logits(model), logits(mixtral(seed=1)))


def test_a_subscriber_follows_a_feed_of_stored_names():
    trainer, server = mixtral(), mixtral(seed=1)
    subscriber = ws.Subscriber("feed", server)
    with ws.Publisher("feed", None) as publisher:
        for version in (1, 2):
            trained(trainer).save_pretrained("folder")
            publisher.state = ws.load("folder")
            publisher.publish(version).result()
            assert subscriber.update() == version and torch.equal(logits(server), logits(trainer))


def test_leftovers_that_the_class_declares_are_passed_over_and_no_others():
    model = tiny("GPT2LMHeadModel")
    headless = {name: each.clone() for name, each in model.transformer.state_dict().items()}  # as on the Hub
    save_file(headless | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, "hub.safetensors")
    assert torch.equal(logits(ws.restore(tiny("GPT2LMHeadModel", seed=1), "hub.safetensors")), logits(model))
    save_file(headless | {"h.0.attn.gate": torch.ones(1)}, "other.safetensors")
    assert ws.match(model, "other.safetensors").unexpected == ["h.0.attn.gate"]


def test_a_head_that_the_file_lacks_is_missing():
    tiny("LlamaModel").save_pretrained("folder")
    assert ws.match(tiny(), "folder").missing == ["lm_head.weight"]


class WithAMask(torch.nn.Linear):
    def __init__(self, device=None):
        super().__init__(2, 2)
        self.register_buffer("mask", torch.ones(2, device=device), persistent=False)


def test_a_buffer_on_meta_that_nothing_can_make_is_a_mismatch():
    ws.save(WithAMask(), "file")
    with torch.device("meta"):
        model, mended = WithAMask(), WithAMask("cpu")
    with pytest.raises(ws.MismatchError, match=r"mask .*meta device"):
        ws.restore(model, "file")
    assert model.weight.is_meta and not ws.restore(mended, "file").weight.is_meta
    with pytest.warns(UserWarning, match="mask are still on the meta device"):
        assert not ws.restore(model, "file", ignore="mask").weight.is_meta


def test_a_run_resumes_a_model_on_meta_with_its_random_state():
    run_of(model := tiny(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 99.0}), "run")
    expected = torch.rand(1)
    with torch.device("meta"):
        empty = type(model)(copy.deepcopy(model.config)).eval()
    with ws.Run("run", {"model": empty}) as run:
        run.resume()
    assert torch.rand(1) == expected and torch.equal(logits(empty), logits(model))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_an_adapters_folder_fills_the_adapter_and_leaves_the_rest(options):
    saved, model = adapted(tiny(), **options), trained(adapted(tiny(), **options))
    saved.save_pretrained("adapter")
    assert torch.equal(logits(ws.restore(model, "adapter")), logits(saved))
    assert ws.match(adapted(tiny(), target_modules=["q_proj", "k_proj", "v_proj"], **options), "adapter").missing
    with torch.device("meta"):
        empty = peft.get_peft_model(tiny(), saved.peft_config["default"])
    assert "base_model.model.model.norm.weight" in ws.match(empty, "adapter").missing


def test_a_pipeline_is_one_checkpoint():
    diffusers = need("diffusers")
    diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler()).save_pretrained("pipe")
    assert list(ws.open("pipe").tensors) == [f"unet.{name}" for name in ws.open("pipe/unet").tensors]
    assert cli("verify", "pipe")[0] == 0
    pipeline = diffusers.DDPMPipeline(unet(seed=1), diffusers.DDPMScheduler())
    for model in (ws.restore(pipeline, "pipe").unet, ws.restore(unet(seed=1), "pipe", at="unet")):
        assert_same(model.state_dict(), unet().state_dict())
