"""`TreeFeedForward` beside dense blocks and a Switch layer: loss in a character model, and speed."""

import sysconfig
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from common import least_cpu_seconds, markdown, parser, publish, remembered, use_one_thread
from torch import nn
from torch.nn.functional import cross_entropy, gelu

from raddt_layer import TreeExperts, TreeFeedForward
from raddt_layer.layer.grouped import Groups

CHARACTERS = 128
CONTEXT = 8
WIDTH = 128
STEPS = 1500
BATCH = 512
FIRST_RATE = 6e-3
STRETCH = 1000  # characters. Every 50th stretch of the training text is held out, to choose the rate
SCORED_ROWS = 100_000
BALANCING_WEIGHT = 0.01  # that of the Switch Transformer


class Switch(nn.Module):
    """A top-1 Switch layer that drops no row. Its experts start as `nn.Linear` does, and use the tree's product."""

    def __init__(self, width, hidden, n_experts):
        super().__init__()
        self.gate = nn.Linear(width, n_experts, bias=False)
        self.first = stacked_linear(width, hidden, n_experts)
        self.second = stacked_linear(hidden, width, n_experts)

    def forward(self, x):
        probabilities = self.gate(x).softmax(dim=1)
        n_experts = probabilities.shape[1]
        gate, expert = probabilities.max(dim=1)
        shares = torch.bincount(expert, minlength=n_experts) / len(x)
        self.balancing_loss = n_experts * (shares * probabilities.mean(dim=0)).sum()
        groups = Groups(expert, n_experts)
        hidden = gelu(groups.linear(groups.sort(x), *self.first))
        return gate.unsqueeze(1) * groups.unsort(groups.linear(hidden, *self.second))


def stacked_linear(n_inputs, n_outputs, count):
    layers = [nn.Linear(n_inputs, n_outputs) for _ in range(count)]
    weight = torch.stack([layer.weight for layer in layers])
    bias = torch.stack([layer.bias for layer in layers])
    return nn.ParameterList([weight.detach(), bias.detach()])


def dense(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


TREE = "`TreeFeedForward(128, 64, depth=4)`"
BLOCKS = {
    "dense, hidden 256": partial(dense, WIDTH, 256),
    "dense, hidden 1,024": partial(dense, WIDTH, 1024),
    "Switch, 16 experts of 64": partial(Switch, WIDTH, 64, 16),
    TREE: partial(TreeFeedForward, WIDTH, 64, depth=4),
}


class CharacterModel(nn.Module):
    def __init__(self, make_block):
        super().__init__()
        self.encoder = nn.Sequential(nn.Embedding(CHARACTERS, 24), nn.Flatten(), nn.Linear(CONTEXT * 24, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.blocks = nn.ModuleList(make_block() for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS))

    def forward(self, windows):
        """The mean loss on the last character of each window."""
        x = self.encoder(windows[:, :-1])
        for norm, block in zip(self.norms, self.blocks, strict=True):
            x = x + block(norm(x))
        return cross_entropy(self.head(x), windows[:, -1])


def read(paths):
    text = bytearray(b"".join(path.read_bytes() for path in paths))
    return torch.frombuffer(text, dtype=torch.uint8).clamp(max=CHARACTERS - 1)


def windows_of(text):
    return text.unfold(-1, CONTEXT + 1, 1).reshape(-1, CONTEXT + 1)


@cache
def windows():
    """Those to train on, to validate on and to test on."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    test_files = files[::10]
    stretches = read(path for path in files if path not in test_files).unfold(0, STRETCH, STRETCH)
    held_out = torch.arange(len(stretches)) % 50 == 0
    return windows_of(stretches[~held_out]), windows_of(stretches[held_out]), windows_of(read(test_files))


def train(name, rate, seed):
    torch.manual_seed(seed)
    training, validation, test = windows()
    model = CharacterModel(BLOCKS[name])
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=STEPS)
    batches = torch.randint(len(training), (STEPS, BATCH), generator=torch.Generator().manual_seed(seed))
    for batch in batches:
        loss = model(training[batch].long())
        for block in model.blocks:
            if isinstance(block, Switch):
                loss = loss + BALANCING_WEIGHT * block.balancing_loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return {"validation": score(model, validation), "test": score(model, test)}


@torch.no_grad()
def score(model, rows):
    """The loss on evenly spaced rows."""
    rows = rows[:: max(len(rows) // SCORED_ROWS, 1)].long()
    return sum(float(model.eval()(part)) * len(part) for part in rows.split(2048)) / len(rows)


def result(name, rate, seed):
    return remembered(("experts", name, rate, seed), partial(train, name, rate, seed))


def best_rate(name):
    """Doubles or halves the rate for as long as the first seed's validation loss falls."""
    rate = FIRST_RATE
    for factor in (2, 0.5):
        while result(name, rate * factor, 0)["validation"] < result(name, rate, 0)["validation"]:
            rate *= factor
    return rate


def compare_losses():
    rows = []
    for name, make_block in BLOCKS.items():
        rate = best_rate(name)
        losses = [result(name, rate, seed)["test"] for seed in range(3)]
        n_parameters = sum(parameter.numel() for parameter in make_block().parameters())
        each = " / ".join(f"{loss:.3f}" for loss in losses)
        rows.append([name, f"{n_parameters:,}", f"{rate:g}", f"{np.mean(losses):.3f}", each])
    publish("experts loss", markdown(["block", "parameters", "rate", "test loss", "by seed"], rows))


def interleaved_milliseconds(calls, repeats):
    """The median processor time of each call. They take turns, so that a busy machine slows all alike."""
    times = np.empty((repeats, len(calls)))
    for repeat in range(repeats):
        for index, call in enumerate(calls):
            start = time.process_time()
            call()
            times[repeat, index] = time.process_time() - start
    return 1000 * np.median(times, axis=0)


def training_step(block, x):
    optimizer = torch.optim.AdamW(block.parameters(), fused=True)
    gradient = torch.randn_like(x)

    def step():
        optimizer.zero_grad()
        block(x.detach().requires_grad_()).backward(gradient)
        optimizer.step()

    return step


def compare_speeds():
    torch.manual_seed(0)
    times = {}
    for n_rows in (BATCH, 4096):
        x = torch.randn(n_rows, WIDTH)
        steps = [training_step(block, x) for block in (BLOCKS[TREE](), dense(WIDTH, 1024))]
        times[f"training step of {TREE}", f"{n_rows:,}", "1,024"] = interleaved_milliseconds(steps, repeats=51)

    for width, hidden, depth in ((WIDTH, 64, 4), (512, 128, 5)):
        dense_hidden = hidden * 2**depth
        blocks = TreeFeedForward(width, hidden, depth), dense(width, dense_hidden)
        calls = [partial(block.eval(), torch.randn(4096, width)) for block in blocks]
        work = f"`TreeFeedForward({width}, {hidden}, depth={depth})` in `eval()`"
        with torch.no_grad():
            times[work, "4,096", f"{dense_hidden:,}"] = interleaved_milliseconds(calls, repeats=9)

    rows = [[*case, f"{ours:.3g}", f"{peer:.3g}", f"{peer / ours:.2f}×"] for case, (ours, peer) in times.items()]
    publish("experts speed", markdown(["work", "rows", "dense hidden", "tree, ms", "dense, ms", "speed-up"], rows))


def experts_alone(experts, leaves, x):
    """Calls each expert that has rows, on rows that were routed and sorted beforehand."""
    calls = [partial(experts[leaf], x[leaves == leaf]) for leaf in leaves.unique().tolist()]
    return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]


@torch.no_grad()
def compare_generation():
    torch.manual_seed(0)
    rows = []
    for width, hidden in ((768, 384), (WIDTH, 64)):
        stacked = TreeFeedForward(width, hidden, depth=3).eval()
        modules = TreeExperts(width, [dense(width, hidden) for _ in range(8)]).eval()
        modules.router = stacked.router
        for n_tokens in (1, 8):
            x = torch.randn(n_tokens, 1, width)
            alone = experts_alone(modules.experts, stacked.router.leaf_index(x), x)
            peer, *ours = least_cpu_seconds([alone, partial(stacked, x), partial(modules, x)], turns=15, calls=3)
            rows.append([f"{width}, {hidden}", n_tokens, f"{1e6 * peer:.0f}", *(f"{own / peer:.1f}×" for own in ours)])
    header = ["width, hidden", "tokens", "experts alone, µs", "`TreeFeedForward`", "`TreeExperts`"]
    publish("experts generation", markdown(header, rows))


def main():
    parts = {"speed": compare_speeds, "generation": compare_generation, "loss": compare_losses}
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    use_one_thread()
    torch.set_flush_denormal(True)
    for name in arguments.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
