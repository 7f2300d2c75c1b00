"""The state that the benchmarks save: GPT-2 124M with AdamW, 1.5 GB."""

import torch
import transformers


def gpt2(device="cpu"):
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    model.to_empty(device=device).tie_weights()
    for parameter in model.parameters():
        torch.nn.init.uniform_(parameter, -0.03, 0.03)
    return model


def stepped(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, **options)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def job(device="cpu", **options):
    model = gpt2(device)
    return {"model": model, "optim": stepped(model, **options)}


def flat(state):
    """Give a job's distinct tensors by name, which is all that the flat formats can take."""
    tensors = {name: parameter.detach() for name, parameter in state["model"].named_parameters()}
    for name, parameter in state["model"].named_parameters():
        tensors.update({f"{name}.{key}": value for key, value in state["optim"].state[parameter].items()})
    return tensors


def trees(state):
    return {name: part.state_dict() for name, part in state.items()}


def train_step(state):
    device = state["model"].device
    tokens = torch.randint(50257, (1, 128) if device.type == "cpu" else (8, 512), device=device)
    state["model"](tokens, labels=tokens).loss.backward()
    state["optim"].step()
    state["optim"].zero_grad()
    tokens.sum().item()  # waits for a GPU
