"""Sentence embeddings of the standard library's docstrings, labelled by the package that each comes from."""

import ast
import sysconfig
from pathlib import Path

import numpy as np
import torch
from common import ROOT

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
N_PACKAGES = 15
MOST_PER_PACKAGE = 200


def docstrings_in(package):
    texts = set()
    for path in package.rglob("*.py"):
        if not any("test" in part for part in path.relative_to(package).parts):
            nodes = ast.walk(ast.parse(path.read_bytes()))
            texts |= {ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return sorted(texts - {None, ""})


def docstrings():
    """Texts and labels, from the packages that have the most of them."""
    packages = sorted(path.parent for path in Path(sysconfig.get_path("stdlib")).glob("*/__init__.py"))
    by_package = [docstrings_in(package) for package in packages if package.name != "test"]
    largest = sorted(by_package, key=len, reverse=True)[:N_PACKAGES]
    rng = np.random.default_rng(0)
    chosen = [rng.permutation(np.array(texts, object))[:MOST_PER_PACKAGE].tolist() for texts in largest]
    return [text for texts in chosen for text in texts], np.repeat(np.arange(N_PACKAGES), list(map(len, chosen)))


@torch.no_grad()
def embeddings():
    """Mean-pooled rows and their labels. The first call downloads the encoder."""
    path = ROOT / "benchmarks/results/docstrings.npz"
    if not path.exists():
        import transformers

        texts, labels = docstrings()
        tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
        encoder = transformers.AutoModel.from_pretrained(ENCODER).eval()
        rows = np.empty((len(texts), encoder.config.hidden_size), np.float32)
        for batch in np.array_split(np.argsort([len(text) for text in texts]), 40):
            tokens = tokenizer(
                [texts[i] for i in batch], padding=True, truncation=True, max_length=64, return_tensors="pt"
            )
            mask = tokens["attention_mask"].unsqueeze(-1)
            rows[batch] = (encoder(**tokens).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1)
        path.parent.mkdir(exist_ok=True)
        np.savez(path, rows=rows, labels=labels)
    stored = np.load(path)
    return stored["rows"], stored["labels"]
