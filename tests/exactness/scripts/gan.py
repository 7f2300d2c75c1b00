"""A GAN that learns a ring of points. The generator is trained on every second step."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils.parametrizations import spectral_norm

import warmstart as ws

STEPS = 12
SAVE_EVERY = 3

torch.manual_seed(0)
np.random.seed(0)
generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(spectral_norm(nn.Linear(2, 16)), nn.LeakyReLU(0.2), nn.Linear(16, 1))
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-3, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-3, betas=(0.5, 0.999))

state = {
    "generator": generator,
    "critic": critic,
    "generator_optim": generator_optimizer,
    "critic_optim": critic_optimizer,
}
with ws.Run("run", state, every=SAVE_EVERY) as run:
    for step in run.loop(STEPS):
        angles = torch.tensor(np.random.uniform(0, 2 * np.pi, 16), dtype=torch.float32)
        real, fake = torch.stack([angles.cos(), angles.sin()], 1), generator(torch.randn(16, 4))

        critic_optimizer.zero_grad()
        (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean().backward()
        critic_optimizer.step()

        if step % 2:
            generator_optimizer.zero_grad()
            softplus(-critic(fake)).mean().backward()
            generator_optimizer.step()

torch.save([generator.state_dict(), critic.state_dict()], "weights.pt")
