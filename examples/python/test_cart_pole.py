"""cart_pole.py on a simulated cluster: pytest test_cart_pole.py"""

import pytest
from cart_pole import Rollout, train

import troupe.testing


class HastyRollout(Rollout):
    """The planted bug. The learner's question may reach the buffer before the episodes do."""

    async def hand_in(self, episodes):
        self.buffer.add(episodes)
        await self.learner.learn()


planted = pytest.mark.xfail(raises=troupe.testing.Failure, strict=True, reason="see it with --runxfail")


@pytest.mark.parametrize("rollout", [pytest.param(HastyRollout, marks=planted), Rollout])
def test_the_learner_finds_the_episodes_that_it_is_told_of(explore, rollout):
    for cluster in explore(100, nodes=3):
        cluster.run(lambda node: train(node, 1, rollout), serve=True)


def test_training_outlives_a_rollout(explore):
    for cluster in explore(20, nodes=4):
        cluster.at(0.005 + cluster.seed * 0.0005, lambda cluster=cluster: cluster.crash(3))
        cluster.run(lambda node: train(node, 3), serve=True)
