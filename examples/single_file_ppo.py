"""PPO in one file of plain torch, with a tree as its actor. Needs gymnasium, and MuJoCo for the inverted pendulum.

Three lines know of the tree: those that make the actor, call `observe`, and call `freeze`.
"""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from raddt_layer import TreeActor
from raddt_layer.export import to_rules

N_ENVS, N_STEPS = 8, 256  # of one rollout
EPOCHS, BATCH_SIZE, LEARNING_RATE = 10, 64, 3e-4
GAMMA, GAE_LAMBDA, CLIP, VALUE_WEIGHT, MAX_GRAD_NORM = 0.99, 0.95, 0.2, 0.5, 0.5


def network(n_inputs, n_outputs):
    return nn.Sequential(nn.Linear(n_inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n_outputs))


def step(env, action):
    """An episode that ends is followed at once by the next."""
    if isinstance(env.action_space, gym.spaces.Box):
        action = action.clip(env.action_space.low, env.action_space.high)
    observation, reward, terminated, truncated, _ = env.step(action)
    done = terminated or truncated
    return env.reset()[0] if done else observation, reward, done


@torch.no_grad()
def collect(envs, observations, actor, critic):
    """One rollout, as (observations, actions, log-probabilities, advantages, returns), and where it ends."""
    steps = []
    for _ in range(N_STEPS):
        policy = actor(observations)
        actions = policy.sample()
        results = zip(*map(step, envs, actions.numpy()), strict=True)
        following, rewards, dones = (torch.tensor(np.array(column), dtype=torch.float32) for column in results)
        steps.append((observations, actions, policy.log_prob(actions), rewards, dones))
        observations = following
    states, actions, log_probs, rewards, dones = map(torch.stack, zip(*steps, strict=True))

    values = critic(torch.cat([states, observations[None]])).squeeze(-1)
    advantages = torch.zeros_like(values)
    for t in reversed(range(N_STEPS)):
        ahead = values[t + 1] + GAE_LAMBDA * advantages[t + 1]
        advantages[t] = rewards[t] + GAMMA * (1 - dones[t]) * ahead - values[t]
    rollout = states, actions, log_probs, advantages[:-1], (advantages + values)[:-1]
    return [column.flatten(0, 1) for column in rollout], observations


def update(rollout, actor, critic, optimizer):
    for _ in range(EPOCHS):
        for rows in torch.randperm(N_ENVS * N_STEPS).split(BATCH_SIZE):
            observations, actions, old_log_probs, advantages, returns = (column[rows] for column in rollout)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            ratio = (actor(observations).log_prob(actions) - old_log_probs).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
            value_loss = nn.functional.mse_loss(critic(observations).squeeze(-1), returns)
            optimizer.zero_grad()
            (VALUE_WEIGHT * value_loss - gain).backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], MAX_GRAD_NORM)
            optimizer.step()


def train(env_id, steps, seed, make_actor=TreeActor):
    torch.manual_seed(seed)
    envs = [gym.make(env_id) for _ in range(N_ENVS)]
    first = [env.reset(seed=N_ENVS * seed + index)[0] for index, env in enumerate(envs)]
    observations = torch.tensor(np.array(first), dtype=torch.float32)
    n_observations, space = observations.shape[1], envs[0].action_space
    continuous = isinstance(space, gym.spaces.Box)

    actor = make_actor(n_observations, space.shape[0] if continuous else space.n, continuous)
    critic = network(n_observations, 1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE, eps=1e-5, fused=True)
    for _ in range(steps // (N_ENVS * N_STEPS)):
        rollout, observations = collect(envs, observations, actor, critic)
        actor.observe(rollout[0])
        update(rollout, actor, critic, optimizer)
    return actor


def mean_return(predict, env_id, n_episodes):
    """Of a function from observations to actions, in episodes that training has not seen."""
    envs = gym.make_vec(env_id, n_episodes, vectorization_mode="sync")
    space = envs.action_space
    observations, _ = envs.reset(seed=10_000)
    returns, playing = np.zeros(n_episodes), np.ones(n_episodes, bool)
    while playing.any():
        actions = predict(observations).reshape(space.shape).astype(space.dtype)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        returns += playing * rewards
        playing &= ~(terminated | truncated)
    return returns.mean()


def main(env_id="InvertedPendulum-v5", steps=41_000, seed=0):
    tree = train(env_id, steps, seed).freeze()
    print(to_rules(tree, digits=3))
    print(f"\nMean return of the frozen tree: {mean_return(tree.predict, env_id, 10):.0f}")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the networks are too small to gain from more
    main()
