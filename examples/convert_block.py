"""Turn one feed-forward block of distilgpt2 into a tree whose leaves have an eighth of its neurons each.

The text is the English of Python's language reference, which comes with Python. It takes about two minutes. Needs
`transformers`, and downloads the model (350 MB).
"""

from pydoc_data.topics import topics

import torch
from torch.nn.functional import mse_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

from raddt_layer import TreeFeedForward

MODEL = "distilbert/distilgpt2"
BLOCK = 3  # of 0 to 5
DEPTH = 3
CONTEXT = 128


def passages(tokenizer):
    """Those to train on and those to test on, each (passages, CONTEXT). No paragraph comes twice."""
    paragraphs = [paragraph for topic in topics.values() for paragraph in topic.split("\n\n")]
    prose = [" ".join(text.split()) for text in paragraphs if text[:1].isalpha() and text.rstrip().endswith(".")]
    tokens = tokenizer("\n".join(dict.fromkeys(prose)), verbose=False).input_ids
    cut = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    held_out = torch.arange(len(cut)) % 8 == 0
    return cut[~held_out], cut[held_out]


@torch.no_grad()
def record(model, block, tokens):
    """What goes into `block` and what comes out, each (tokens, width). So the whole model runs only once."""
    calls = []
    with block.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
        for batch in tokens.split(16):
            model.transformer(batch, use_cache=False)
    return [torch.cat(parts).flatten(0, 1) for parts in zip(*calls, strict=True)]


def distill(block, x, y, steps, rate=1e-3):
    optimizer = torch.optim.Adam(block.train().parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in range(steps):
        batch = torch.randint(len(x), (512,))
        optimizer.zero_grad()
        mse_loss(block(x[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    return block.eval()


@torch.no_grad()
def perplexity(model, tokens):
    return float(torch.stack([model(row, labels=row).loss for row in tokens.split(1)]).mean().exp())


def main(name=MODEL, steps=250, n_passages=None):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    training, test = (part[:n_passages] for part in passages(AutoTokenizer.from_pretrained(name)))
    layer = model.transformer.h[BLOCK]
    dense = layer.mlp
    print(f"Perplexity with the dense block: {perplexity(model, test):.1f}")

    x, y = record(model, dense, training)
    layer.mlp = TreeFeedForward.from_dense(
        dense.c_fc, dense.act, dense.c_proj, x, hidden=dense.c_fc.nf // 8, depth=DEPTH
    )
    print(f"With the tree: {perplexity(model, test):.1f}")

    distill(layer.mlp, x, y, steps)
    print(f"After {steps} steps of distillation: {perplexity(model, test):.1f}")


if __name__ == "__main__":
    main()
