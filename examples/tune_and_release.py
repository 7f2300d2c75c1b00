"""Tunes the real SmolLM2 on two ranks, in full or with LoRA, exports it, and has the export generate the same text.

torchrun --nproc-per-node 2 examples/tune_and_release.py FOLDER [lora]
"""

import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import warmstart as ws

NAME, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
QUESTION = [{"role": "user", "content": "What does warmstart do?"}]
ANSWERS = ["It brings a job back warm.", "It brings a job back warm, bit for bit."]


def answer_of(model, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    tokens = model.eval().generate(**prompt, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def main(folder, is_lora):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    before = answer_of(model, tokenizer)
    if is_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        trained = torch.nn.parallel.DistributedDataParallel(model)
    else:
        trained = fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(
        [each for each in trained.parameters() if each.requires_grad], 3e-3 if is_lora else 1e-4
    )
    chat = [*QUESTION, {"role": "assistant", "content": ANSWERS[dist.get_rank()]}]
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]

    with ws.Run(folder / "run", {"model": trained.train(), "optim": optimizer}, group=dist.group.WORLD) as run:
        for _ in run.loop(STEPS):
            trained(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    live = answer_of(model, tokenizer)

    if dist.get_rank() == 0:
        release = folder / "release"
        ws.export(folder / "run", release, base=NAME, merge=is_lora)
        loaders = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
        released = answer_of(*(loader.from_pretrained(release) for loader in loaders))
        print(f"before:   {before!r}\nlive:     {live!r}\nreleased: {released!r}")
        assert released == live != before
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] == ["lora"])
