"""A tree as the head of a pretrained text encoder, under the Hugging Face Trainer, with early stopping and resume.

It tells from a docstring which of Python's standard packages it belongs to. Needs the extra `huggingface`.
Run it again with the same folder to go on from the last checkpoint.
"""

import ast
import random
import sys
import sysconfig
from pathlib import Path

import torch
import transformers
from raddt_integrations.huggingface import AlphaCallback
from torch import nn
from transformers.trainer_utils import get_last_checkpoint

from raddt_layer import HardObliqueTree, agreement, parameter_groups

PACKAGES = ["asyncio", "email", "importlib", "logging", "unittest", "xml"]


def docstrings():
    """Shuffled pairs of a text and the index of its package."""
    found = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            if "test" in path.parent.parts[-2:]:
                continue
            nodes = ast.walk(ast.parse(path.read_bytes()))
            texts = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
            found |= {text: label for text in texts if text}
    return random.Random(0).sample(list(found.items()), len(found))


class Classifier(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(encoder)
        width = self.encoder.config.hidden_size
        self.tree = HardObliqueTree(width, len(PACKAGES), depth=4, leaves="shared", task="classification")

    def features(self, input_ids, attention_mask):
        """The mean of each text's tokens, which is the tree's input."""
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1)
        return (tokens * mask).sum(dim=1) / mask.sum(dim=1)

    def forward(self, input_ids, attention_mask, labels):
        log_probabilities = self.tree(self.features(input_ids, attention_mask))
        return {"loss": nn.functional.nll_loss(log_probabilities, labels), "logits": log_probabilities}


def main(folder="text_head", encoder="sentence-transformers/all-MiniLM-L6-v2", steps=200):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    model = Classifier(encoder)
    options = {"truncation": True, "max_length": 24, "return_token_type_ids": False}
    rows = [{**tokenizer(text, **options), "labels": label} for text, label in docstrings()]
    valid = rows[:200]
    test = rows[200:500]
    train = rows[500:]

    collate = transformers.DataCollatorWithPadding(tokenizer)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=32,
        eval_strategy="steps",  # in eval(), so that early stopping sees the hard tree
        eval_steps=steps // 5,
        save_steps=steps // 5,
        save_total_limit=2,  # the best and the last
        restore_callback_states_from_checkpoint=True,  # the patience of early stopping
        load_best_model_at_end=True,
        metric_for_best_model="accuracy",
        dataloader_pin_memory=False,
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=collate,
        train_dataset=train,
        eval_dataset=valid,
        compute_metrics=lambda out: {"accuracy": (out.predictions.argmax(axis=1) == out.label_ids).mean()},
        callbacks=[AlphaCallback(), transformers.EarlyStoppingCallback(2)],
        optimizers=(torch.optim.AdamW(parameter_groups(model), lr=5e-5), None),
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if Path(folder).is_dir() else None)

    batch = collate(test).to(trainer.args.device)
    print(f"Hard test accuracy: {trainer.predict(test).metrics['test_accuracy']:.1%}")
    with torch.no_grad():
        print(agreement(model.tree, model.eval().features(batch["input_ids"], batch["attention_mask"])))


if __name__ == "__main__":
    main(*sys.argv[1:3])
