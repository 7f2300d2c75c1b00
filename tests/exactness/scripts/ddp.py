"""An image classifier with BatchNorm and dropout. Start it with torchrun."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import warmstart as ws

STEPS = 12
SAVE_EVERY = 3

dist.init_process_group("gloo")
torch.manual_seed(0)
images = TensorDataset(torch.randn(60, 1, 6, 6), torch.randint(3, (60,)))
sampler = DistributedSampler(images)
loader = StatefulDataLoader(images, batch_size=4, sampler=sampler)

torch.manual_seed(dist.get_rank())
layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 3)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)


def batches(first_epoch):
    for epoch in range(first_epoch, 100):
        sampler.set_epoch(epoch)
        yield from loader


state = {"model": model, "optim": optimizer, "sched": scheduler, "loader": loader}
with ws.Run("run", state, every=SAVE_EVERY, group=dist.group.WORLD) as run:
    last_step = max(run.resume() - 1, 0)
    for _step, (inputs, labels) in zip(run.loop(STEPS), batches(last_step // len(loader))):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        scheduler.step()

if dist.get_rank() == 0:
    torch.save(model.module.state_dict(), "weights.pt")
dist.destroy_process_group()
