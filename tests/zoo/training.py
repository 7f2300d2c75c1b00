"""The small model and the training steps that several families share."""

import inspect

from support import need

from zoo.harness import Job

torch = need("torch")
nn = torch.nn

FEATURES = 16
BATCH = 8


def small_model(width=16, dtype=torch.float32):
    """At the default width its layers have equal shapes, so state that goes to the wrong one passes a shape check."""
    layers = [nn.Linear(FEATURES, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.1)]
    layers += [nn.Linear(width, width), nn.Tanh(), nn.Linear(width, FEATURES)]
    return nn.Sequential(*layers).to(dtype)


def draw_batch(dtype=torch.float32):
    return torch.randn(BATCH, FEATURES).to(dtype)


def reconstruction_loss(model, batch):
    return (model(batch) - batch).float().square().mean()


def random_loss(model):
    """Give the model's loss on a new batch."""
    dtype = next(model.parameters()).dtype
    return reconstruction_loss(model, draw_batch(dtype))


def descend(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def plain_step(model, optimizer):
    return descend(optimizer, random_loss(model))


def closure_for(model, optimizer):
    """Draw a batch, and give a function that computes its loss and gradients as often as an optimizer asks."""
    batch = draw_batch()

    def closure():
        optimizer.zero_grad()
        loss = reconstruction_loss(model, batch)
        loss.backward()
        return loss

    return closure


def closure_step(model, optimizer):
    return optimizer.step(closure_for(model, optimizer))


def evaluated_step(model, optimizer):
    """Schedule-free optimizers swap the weights between two modes, and ask to be saved in the evaluation mode."""
    optimizer.train()
    loss = plain_step(model, optimizer)
    optimizer.eval()
    return loss


def optimizer_job(model, optimizer, step=plain_step):
    return Job({"model": model, "optim": optimizer}, lambda number: step(model, optimizer))


def scheduler_job(make_scheduler):
    model = small_model()
    # Cyclic schedules drive the momentum too.
    optimizer = torch.optim.SGD(two_groups(model), lr=0.05, momentum=0.9)
    scheduler = make_scheduler(optimizer)
    watches_the_loss = "metrics" in inspect.signature(scheduler.step).parameters

    def step(number):
        loss = plain_step(model, optimizer)
        if watches_the_loss:
            scheduler.step(loss.item())
        else:
            scheduler.step()
        return loss

    return Job({"model": model, "optim": optimizer, "scheduler": scheduler}, step)


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.ndim == 2]


def vectors(model):
    return [parameter for parameter in model.parameters() if parameter.ndim == 1]


def two_groups(model):
    """Group the parameters as most jobs do, which puts them in another order than the model's."""
    return [{"params": matrices(model)}, {"params": vectors(model)}]


def adamw_for(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=1e-3)


def adamw_job(model, compute_loss):
    """Train a model in train mode with AdamW. `compute_loss` takes the model, and draws its own batch."""
    model.train()
    optimizer = adamw_for(model)
    return Job({"model": model, "optim": optimizer}, lambda number: descend(optimizer, compute_loss(model)))


def as_if_pretrained(model):
    """Move the values that start as constants, so that one that is frozen and not restored shows as a difference."""
    tensors = list(model.parameters())
    for module in model.modules():
        if "FrozenBatchNorm" in type(module).__name__:
            tensors.extend(module.buffers())
    with torch.no_grad():
        for tensor in tensors:
            tensor.add_(torch.randn_like(tensor), alpha=0.01)
    return model


def classes_in(module):
    """Give the names of a module's public classes that have a `step`: its optimizers, wrappers or schedulers."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {name for name, value in public.items() if isinstance(value, type) and hasattr(value, "step")}
