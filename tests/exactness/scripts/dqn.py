"""Deep Q-learning in a corridor, with a replay buffer and a target network."""

import copy
import random

import numpy as np
import torch
from torch import nn

import warmstart as ws

STEPS = 18
SAVE_EVERY = 3
LEARNING_STARTS, SYNC_EVERY = 4, 5


class Corridor:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.place = 0.0

    def step(self, action):
        self.place += (0.4 if action else -0.4) + self.rng.normal(0, 0.1)
        reward, is_over = self.place, abs(self.place) > 1
        if is_over:
            self.place = 0.0
        return reward, is_over


class ReplayBuffer:
    def __init__(self, capacity):
        self.rows = np.zeros((capacity, 5), np.float32)
        self.added = 0

    def add(self, *transition):
        self.rows[self.added % len(self.rows)] = transition
        self.added += 1

    def sample(self, count):
        chosen = np.random.randint(min(self.added, len(self.rows)), size=count)
        return torch.from_numpy(self.rows[chosen]).split(1, 1)


random.seed(0)
np.random.seed(0)
torch.manual_seed(0)
env, replay = Corridor(), ReplayBuffer(10)
network = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 2))
target = copy.deepcopy(network)
optimizer = torch.optim.Adam(network.parameters(), 0.01)

state = {"network": network, "target": target, "optim": optimizer, "replay": replay, "env": env}
with ws.Run("run", state, every=SAVE_EVERY) as run:
    for step in run.loop(STEPS):
        place = env.place
        explores = random.random() < 1 - step / STEPS
        action = random.randrange(2) if explores else network(torch.tensor([place])).argmax().item()
        reward, is_over = env.step(action)
        replay.add(place, action, reward, is_over, env.place)

        if step >= LEARNING_STARTS:
            places, actions, rewards, ends, next_places = replay.sample(8)
            with torch.no_grad():
                wanted = rewards + 0.9 * (1 - ends) * target(next_places).amax(1, keepdim=True)
            optimizer.zero_grad()
            nn.functional.mse_loss(network(places).gather(1, actions.long()), wanted).backward()
            optimizer.step()
            if step % SYNC_EVERY == 0:
                target.load_state_dict(network.state_dict())

torch.save(network.state_dict(), "weights.pt")
