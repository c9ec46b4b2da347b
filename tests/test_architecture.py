"""Imports run one way, and the public surface only grows. Run this file to add new public names to its list."""

import ast
import importlib
import inspect
from functools import cached_property
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
LISTED = ROOT / "tests/samples/public_api.txt"
PUBLIC = ["raddt_layer", *(f"raddt_layer.{name}" for name in ("checks", "export", "functional", "progress", "storage"))]
PUBLIC += [f"raddt_integrations.{name}" for name in ("mpc", "sb3", "sklearn")]
LAYERS = [
    "checks progress topology functional scaling selection ranks",
    "kernels",
    "frozen output_map storage leaf_fits",
    "tree dispatch normalization initialization targets padding",
    "schedule margin leaves fine_tuning",
    "training export",
]


def imports(folder, package):
    """(importing module, imported name), both in full."""
    for path in (ROOT / folder).rglob("*.py"):
        module = ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


def test_the_core_imports_one_way():
    height = {name: i for i, names in enumerate(LAYERS) for name in names.split()} | {"__init__": len(LAYERS)}
    for module, name in imports("raddt_layer", "raddt_layer"):
        assert not name.startswith("raddt_integrations"), module
        if name.startswith("raddt_layer."):
            pair = module.split(".")[1], name.split(".")[1]
            assert height[pair[0]] >= height[pair[1]] or pair == ("frozen", "export"), (module, name)
            assert set(pair) != {"training", "export"}, (module, name)


def test_integrations_use_public_names_and_not_each_other():
    for module, name in imports("integrations", "raddt_integrations"):
        source, _, last = name.rpartition(".")
        if name.startswith("raddt_layer"):
            assert source in PUBLIC, (module, name)
            assert last in importlib.import_module(source).__all__, (module, name)
        elif name.startswith("raddt_integrations"):
            assert name.split(".")[1] == module.split(".")[1], (module, name)


def surface():
    """One line for each name, and one for each argument with its place and default, so that additions change none."""

    def lines(name, thing):
        yield name
        if inspect.isfunction(thing):
            for i, p in enumerate(inspect.signature(thing).parameters.values()):
                place = i if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) else "keyword"
                default = "" if p.default is p.empty else f"={p.default!r}"
                yield from [f"{name}({place}: {p.name}{default})"] * (p.name not in ("self", "cls", "_cls"))

    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            thing, full = getattr(module, name), f"{module.__name__}.{name}"
            yield from lines(full, thing)
            owners = [c for c in getattr(thing, "__mro__", ())[::-1] if c.__module__.startswith("raddt")]
            members = {
                key: value for c in owners for key, value in (inspect.get_annotations(c) | dict(vars(c))).items()
            }
            hosts = [c for c in getattr(thing, "__mro__", ()) if c not in owners]  # torch's and SB3's hooks are theirs
            theirs = {key for c in hosts for key in (*vars(c), *inspect.get_annotations(c))} - {"__init__", "forward"}
            for key in members.keys() - theirs:
                member = members[key]
                if not key.startswith(("_", "set_")) or (key == "__init__" and name not in MADE_FOR_THE_USER):
                    member = member if isinstance(member, cached_property) else getattr(member, "__func__", member)
                    yield from lines(f"{full}.{key}", member)


MADE_FOR_THE_USER = ("Distillation", "PiecewiseAffineController", "Report", "TrainableController")


def test_the_public_surface_is_the_listed_one():
    listed, found = set(LISTED.read_text(encoding="utf-8").splitlines()), set(surface())
    assert not listed - found, "a public name or argument was changed or removed"
    assert not found - listed, "run this file, to list the new public names"


def test_public_classes_name_their_package():
    for module in map(importlib.import_module, PUBLIC):
        for thing in (getattr(module, name) for name in module.__all__):
            assert not inspect.isclass(thing) or thing.__module__ == module.__name__


if __name__ == "__main__":
    LISTED.touch()
    LISTED.write_text("\n".join(sorted({*LISTED.read_text(encoding="utf-8").splitlines(), *surface()})) + "\n", "utf-8")
