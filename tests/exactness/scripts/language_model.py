"""A character model, with gradient accumulation, mixed precision and an average of its weights."""

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import warmstart as ws

STEPS = 24  # micro-batches
SAVE_EVERY = 3
ACCUMULATE, CONTEXT, WIDTH = 4, 8, 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(128, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, 128, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.block(self.tokens(tokens) + self.places.weight, mask, is_causal=True))


torch.manual_seed(0)
text = torch.tensor(list(b"the job stopped at night, and in the morning it went on as if it never had. " * 4))
sampler = torch.Generator().manual_seed(1)
model = Model()
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS // ACCUMULATE)
scaler = torch.amp.GradScaler("cpu", growth_interval=3)

state = {"model": model, "ema": ema, "optim": optimizer, "sched": scheduler, "scaler": scaler, "sampler": sampler}
with ws.Run("run", state, every=SAVE_EVERY) as run:
    for step in run.loop(STEPS):
        starts = torch.randint(len(text) - CONTEXT, (4, 1), generator=sampler)
        batch = text[starts + torch.arange(CONTEXT + 1)]
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        scaler.scale(loss / ACCUMULATE).backward()
        if (step + 1) % ACCUMULATE == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
            ema.update_parameters(model)

torch.save([model.state_dict(), ema.state_dict()], "weights.pt")
