"""One block of distilgpt2, replaced by a tree and by its peers. About ten minutes."""

import runpy
from copy import deepcopy

import numpy as np
import torch
from common import ROOT, markdown, parser, publish, use_one_thread
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from raddt_layer import TreeFeedForward

EXAMPLE = runpy.run_path(str(ROOT / "examples/convert_block.py"))
HIDDEN = 384
STEPS = 250
SEEDS = range(3)
RATES = (1e-3, 3e-3, 1e-2, 3e-2)


class Constant(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, x):
        return self.value.expand_as(x)


def starts(dense, x):
    """How to make each block that is distilled. A tree of depth 0 is one dense block."""
    parts = dense.c_fc, dense.act, dense.c_proj
    return {
        "`TreeFeedForward(768, 384, depth=3)`": lambda: TreeFeedForward(768, HIDDEN, 3, activation=dense.act),
        "one dense block, pruned to 384 neurons": lambda: TreeFeedForward.from_dense(*parts, x, hidden=HIDDEN, depth=0),
        "`from_dense`": lambda: TreeFeedForward.from_dense(*parts, x, hidden=HIDDEN, depth=3),
    }


def main():
    parser(__doc__, data=False).parse_args()
    use_one_thread()
    model = AutoModelForCausalLM.from_pretrained(EXAMPLE["MODEL"]).eval()
    training, test = EXAMPLE["passages"](AutoTokenizer.from_pretrained(EXAMPLE["MODEL"]))
    layer = model.transformer.h[EXAMPLE["BLOCK"]]
    dense = layer.mlp
    all_x, all_y = EXAMPLE["record"](model, dense, training)
    held_out = torch.arange(len(all_x)) // EXAMPLE["CONTEXT"] % 7 == 3
    x, y = all_x[~held_out], all_y[~held_out]

    def perplexity(block):
        layer.mlp = block.eval()
        return EXAMPLE["perplexity"](model, test)

    def held_out_error(block):
        return nn.functional.mse_loss(block(all_x[held_out]), all_y[held_out]).item()

    def distilled(start, rate):
        return EXAMPLE["distill"](deepcopy(start), x, y, STEPS, rate)

    def row(name, rate, scores):
        gap_left = (np.mean(scores) - best) / (worst - best)
        cells = [
            name,
            rate,
            f"{np.mean(scores):.1f}",
            " / ".join(f"{score:.1f}" for score in scores),
            f"{gap_left:.0%}",
        ]
        print(cells, flush=True)
        return cells

    best, worst = perplexity(dense), perplexity(Constant(y.mean(dim=0)))
    rows = [row("the dense block, 3,072 neurons", "", [best]), row("a constant", "", [worst])]
    for name, make in starts(dense, x).items():
        blocks = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            blocks.append(make())
        rate = min(RATES, key=lambda rate, start=blocks[0]: held_out_error(distilled(start, rate)))
        rows.append(row(name, rate, [perplexity(distilled(block, rate)) for block in blocks]))
    rows.append(row("`from_dense`, not distilled", "", [perplexity(block) for block in blocks]))
    publish("from dense", markdown(["block", "rate", "perplexity", "by seed", "gap left"], rows))


if __name__ == "__main__":
    main()
