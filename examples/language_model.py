"""A small GPT-2 whose feed-forward blocks are swapped for trees, and a picture of which characters reach which leaf.

It learns Python from the standard library, one character at a time, in under a minute. Needs `transformers` and
`matplotlib`, and downloads nothing.
"""

import sysconfig
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

from raddt_layer import TreeFeedForward

CHARACTERS = 128  # ASCII
CONTEXT = 32
WIDTH = 64
DEPTH = 3
SHOWN_CHARACTERS = 48


def passages():
    """Those to train on and those to test on, each (passages, CONTEXT + 1)."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join(path.read_bytes() for path in files))
    characters = torch.frombuffer(text, dtype=torch.uint8).clamp(max=CHARACTERS - 1).long()
    cut = characters.unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out = torch.arange(len(cut)) % 100 == 0
    return cut[~held_out], cut[held_out]


def new_model():
    sizes = {"vocab_size": CHARACTERS, "n_positions": CONTEXT, "n_embd": WIDTH, "n_layer": 2, "n_head": 4}
    no_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))
    for block in model.transformer.h:
        block.mlp = TreeFeedForward(WIDTH, hidden=64, depth=DEPTH)  # the only line that knows of trees
    return model


def loss_on(model, batch):
    logits = model(batch[:, :-1]).logits
    return cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def train(model, rows, steps):
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_on(model, rows[torch.randint(len(rows), (16,))]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def evaluate(model, rows):
    """The loss, and for each block how often each character reaches each leaf, (leaves, characters)."""
    counts = []

    def count(router, inputs, outputs):
        leaves, _ = outputs
        cells = leaves[..., 0] * CHARACTERS + rows[:, :-1]
        counts.append(cells.flatten().bincount(minlength=2**DEPTH * CHARACTERS).reshape(-1, CHARACTERS))

    hooks = [block.mlp.router.register_forward_hook(count) for block in model.transformer.h]
    loss = loss_on(model.eval(), rows)
    for hook in hooks:
        hook.remove()
    return float(loss), counts


def draw(counts, path):
    figure = Figure(figsize=(10, 5), layout="constrained")
    all_axes = figure.subplots(len(counts))
    for number, (axes, table) in enumerate(zip(all_axes, counts, strict=True), start=1):
        shown = table.sum(dim=0).topk(SHOWN_CHARACTERS).indices
        shown = shown[table[:, shown].argmax(dim=0).argsort(stable=True)]  # by their most usual leaf
        image = axes.imshow(table[:, shown] / table[:, shown].sum(dim=0), cmap="Blues", vmin=0, vmax=1, aspect="auto")
        names = [{" ": "␣", "\n": "↵"}.get(chr(code), chr(code)) for code in shown.tolist()]
        axes.set_xticks(range(len(names)), names, family="monospace", parse_math=False)
        shares = table.sum(dim=1) / table.sum()
        axes.set_yticks(range(len(table)), [f"leaf {leaf}: {share:.0%}" for leaf, share in enumerate(shares)])
        axes.set_title(f"Block {number}", loc="left")
    all_axes[-1].set_xlabel("the most frequent characters (␣ is a space, and ↵ a new line)")
    figure.colorbar(image, ax=all_axes, label="share of the character's occurrences")
    figure.savefig(path, dpi=100)


def main(folder=".", steps=800):
    torch.manual_seed(0)
    training, test = passages()
    model = new_model()
    train(model, training, steps)
    loss, counts = evaluate(model, test)
    picture = Path(folder, "experts.png")
    draw(counts, picture)
    print(f"Test loss: {loss:.2f} a character. Wrote {picture}")


if __name__ == "__main__":
    main()
