"""peft's methods on a tiny frozen Llama, each trained with AdamW."""

from functools import partial

import pytest
from support import need

from zoo import training
from zoo.harness import Job, Member, check_resume, each_member, each_source

torch = need("torch")

pytestmark = pytest.mark.usefixtures("offline")

QUICK = {"LoRA-modules-to-save", "VeRA"}

VOCABULARY = 64
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"num_virtual_tokens": 4}


def adapted_llama(config_name, **options):
    transformers = need("transformers")
    peft = need("peft")
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    base = training.as_if_pretrained(transformers.LlamaForCausalLM(config))
    return peft.get_peft_model(base, getattr(peft, config_name)(task_type="CAUSAL_LM", **options))


def language_loss(model):
    ids = torch.randint(VOCABULARY, (2, 8))
    return model(input_ids=ids, labels=ids).loss


def build(config_name, options):
    return training.adamw_job(adapted_llama(config_name, **options), language_loss)


def build_adalora_with_pruning():
    """Train as AdaLoRA is meant to be trained, with ranks pruned on both sides of the save."""
    model = adapted_llama("AdaLoraConfig", **ATTENTION, init_r=4, target_r=2, tinit=1, tfinal=1, total_step=10)
    model.train()
    optimizer = training.adamw_for(model)

    def step(number):
        loss = language_loss(model)
        loss.backward()
        optimizer.step()
        model.base_model.update_and_allocate(number)
        optimizer.zero_grad()
        return loss

    return Job({"model": model, "optim": optimizer}, step)


def member(name, config_name, **options):
    return Member(f"peft/{name}", partial(build, config_name, options), quick=name in QUICK)


MEMBERS = [
    member("LoRA", "LoraConfig", **ATTENTION, r=2, lora_dropout=0.1),
    member("LoRA-embedding", "LoraConfig", target_modules=["embed_tokens"], r=2),
    member("LoRA-modules-to-save", "LoraConfig", **ATTENTION, r=2, modules_to_save=["lm_head"]),
    member("LoRA-trainable-tokens", "LoraConfig", **ATTENTION, r=2, trainable_token_indices=list(range(16))),
    member("DoRA", "LoraConfig", **ATTENTION, r=2, use_dora=True),
    member("AdaLoRA", "AdaLoraConfig", **ATTENTION, init_r=4, target_r=2, total_step=10),
    Member("peft/AdaLoRA-pruning", build_adalora_with_pruning),
    member("FourierFT", "FourierFTConfig", **ATTENTION, n_frequency=16),
    member("HRA", "HRAConfig", **ATTENTION, r=2),
    member("IA3", "IA3Config"),
    member("LN-tuning", "LNTuningConfig"),
    member("LoHa", "LoHaConfig", **ATTENTION, r=2),
    member("LoKr", "LoKrConfig", **ATTENTION, r=2),
    member("OFT", "OFTConfig", **ATTENTION, oft_block_size=4),
    member("VB-LoRA", "VBLoRAConfig", **ATTENTION, r=2, num_vectors=8, vector_length=4),
    member("VeRA", "VeraConfig", **ATTENTION, r=4),
    member("p-tuning", "PromptEncoderConfig", **PROMPT, encoder_hidden_size=8),
    member("prefix-tuning", "PrefixTuningConfig", **PROMPT),
    member("prompt-tuning", "PromptTuningConfig", **PROMPT),
]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)
