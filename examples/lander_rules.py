"""The lunar lander as rules that fit on one screen, in about three minutes.

The teacher is the hand-written pilot that comes with gymnasium. A trained SB3 model would go in the same place.
Needs the extra `rl`, and `gymnasium[box2d]`.
"""

from functools import partial

import gymnasium as gym
from gymnasium.envs.box2d.lunar_lander import heuristic
from raddt_integrations.sb3 import distill_policy

from raddt_layer.export import to_rules

ENV = "LunarLander-v3"
FEATURES = ["x", "height", "drift", "climb", "tilt", "spin", "left_leg", "right_leg"]
ACTIONS = ["coast", "left engine", "main engine", "right engine"]


def main(effort=1.0):
    pilot = partial(heuristic, gym.make(ENV))
    student = distill_policy(
        pilot,
        ENV,
        seed=0,
        max_leaf_nodes=8,
        max_features_per_split=2,
        effort=effort,
        feature_names=FEATURES,
        action_names=ACTIONS,
    )
    print(to_rules(student.tree, digits=3))
    print(student.report)


if __name__ == "__main__":
    main()
