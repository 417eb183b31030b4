"""Rollout actors, a replay buffer and a learner balance a pole: python cart_pole.py

The learner imitates the best of the recent episodes. Kill a rollout's process meanwhile, and it still learns.
"""

import os
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor, nn

import troupe

MAX_STEPS = 500
SOLVED = 475
CARTS = 32


class Episode(NamedTuple):
    states: Tensor
    actions: Tensor


def make_policy() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))


def advance(states: Tensor, actions: Tensor) -> Tensor:
    """The classic cart and pole, 20 ms later. Action 1 pushes right."""
    _, speed, angle, spin = states.T
    push = (20 * actions - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
    torque = (9.8 * angle.sin() - angle.cos() * push) / (0.5 * (4 / 3 - 0.1 * angle.cos() ** 2 / 1.1))
    return states + 0.02 * torch.stack([speed, push - 0.05 * torque * angle.cos() / 1.1, spin, torque], 1)


@torch.no_grad()
def play_episodes(policy: nn.Module, random: torch.Generator) -> list[Episode]:
    states = torch.rand(CARTS, 4, generator=random) * 0.1 - 0.05
    lengths = torch.zeros(CARTS, dtype=torch.int64)
    stands = torch.ones(CARTS, dtype=torch.bool)
    seen: list[Tensor] = []
    taken: list[Tensor] = []
    while stands.any() and len(seen) < MAX_STEPS:
        seen.append(states)
        taken.append(torch.multinomial(policy(states).softmax(1), 1, generator=random)[:, 0])
        lengths += stands
        states = advance(states, taken[-1])
        stands &= (states[:, 0].abs() < 2.4) & (states[:, 2].abs() < 0.2095)
        states *= stands[:, None]
    all_states, all_actions = torch.stack(seen, 1), torch.stack(taken, 1)
    return [Episode(all_states[cart, :end], all_actions[cart, :end]) for cart, end in enumerate(lengths)]


class ReplayBuffer(troupe.Actor):
    def __init__(self, capacity: int) -> None:
        self.episodes: deque[Episode] = deque(maxlen=capacity)

    def add(self, episodes: list[Episode]) -> None:
        self.episodes.extend(episodes)

    def best(self, count: int) -> list[Episode]:
        if len(self.episodes) < count:
            raise LookupError(f"the buffer has only {len(self.episodes)} episodes")
        return sorted(self.episodes, key=lambda episode: len(episode.actions))[-count:]


class Learner(troupe.Actor):
    def __init__(self, buffer: troupe.Handle[ReplayBuffer]) -> None:
        self.buffer = buffer
        self.policy = make_policy()
        self.adam = torch.optim.Adam(self.policy.parameters(), 0.02)
        self.weights = troupe.Publisher(self.node, "policy")
        self.weights.publish(self.policy.state_dict())

    def learn(self) -> None:
        states, actions = map(torch.cat, zip(*self.buffer.best(12).get(), strict=True))
        for _ in range(5):
            self.adam.zero_grad()
            nn.functional.cross_entropy(self.policy(states), actions).backward()
            self.adam.step()
        self.weights.publish(self.policy.state_dict())


class Rollout(troupe.Actor):
    def __init__(self, buffer: troupe.Handle[ReplayBuffer], learner: troupe.Handle[Learner]) -> None:
        print(f"a rollout starts on rank {self.node.rank}, in process {os.getpid()}", flush=True)
        self.buffer = buffer
        self.learner = learner
        self.random = torch.Generator().manual_seed(self.node.random_number())
        self.weights = troupe.Subscriber(self.node, "policy")
        self.policy = make_policy()

    async def play(self) -> float:
        """Gives the episodes' mean length."""
        self.policy.load_state_dict(await self.weights.next())
        episodes = play_episodes(self.policy, self.random)
        await self.hand_in(episodes)
        return sum(len(episode.actions) for episode in episodes) / len(episodes)

    async def hand_in(self, episodes: list[Episode]) -> None:
        await self.buffer.add(episodes)  # First, since the learner is about to ask for them.
        await self.learner.learn()


def train(node: troupe.Node, rounds: int = 500, rollout: type[Rollout] = Rollout) -> float:
    """Rank 0 has the learner, rank 1 the buffer, and each other a rollout. Gives the last mean length."""
    buffer = node.spawn(ReplayBuffer, 2 * CARTS, rank=1)
    learner = node.spawn(Learner, buffer)
    rollouts = [
        node.supervise(rollout, buffer, learner, name=f"rollout {rank}", ranks=[rank])
        for rank in range(2, node.size)
    ]
    length = 0.0
    for number in range(rounds):
        for call in [one.play() for one in rollouts]:
            try:
                length = call.get()
            except troupe.Error as failure:
                if failure.code != "lost_peer":
                    raise
                print(failure, flush=True)  # Its supervisor starts another.
        print(f"round {number}: the pole stands for {length:.0f} steps", flush=True)
        if length >= SOLVED:
            break
    return length


if __name__ == "__main__":
    torch.set_num_threads(1)
    with troupe.start(4) as node:
        print("solved" if train(node) >= SOLVED else "not solved")
