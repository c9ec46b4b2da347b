"""Imports run one way, and the public names change only on purpose. Run this file to list them anew."""

import ast
import importlib
import inspect
from functools import cached_property
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LISTED = ROOT / "tests/samples/public_api.txt"
PUBLIC = [
    "raddt_layer",
    *(f"raddt_layer.{name}" for name in ("checks", "export", "functional", "progress", "storage", "trees")),
]
PUBLIC += [f"raddt_integrations.{name}" for name in ("huggingface", "lightning", "mpc", "sb3", "sklearn")]
FOLDERS = {"raddt_layer": "raddt_layer", "raddt_integrations": "integrations"}
CORE_ROOMS = ["kernels", "trees", "frozen", "layer", "export", "training"]  # each imports only those before it
MPC_ROOMS = ["loop", "problem", "controller", "verify", "distill"]
SB3_ROOMS = ["frozen", "policies", "distill", "learning"]


def sources():
    """Each module's full name, and its syntax tree."""
    for package, folder in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            yield (
                ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]),
                ast.parse(path.read_bytes()),
            )


def imports(package=""):
    """(importing module, imported name), both in full. Imports inside functions and for type checks count too."""
    for module, tree in sources():
        for node in ast.walk(tree) if module.startswith(package) else ():
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("package", "rooms"),
    [("raddt_layer", CORE_ROOMS), ("raddt_integrations.mpc", MPC_ROOMS), ("raddt_integrations.sb3", SB3_ROOMS)],
)
def test_folders_import_one_way(package, rooms):
    def height(name):
        room = name.removeprefix(f"{package}.").split(".")[0]
        room = "policies" if room == "contrib" else room  # it lies outside that folder since its path is public
        return rooms.index(room) if room in rooms else len(rooms) if room in ("__init__",) else -1

    for module, name in imports(package):
        if name.startswith(f"{package}.") and not module.endswith(".migrations"):  # they reach into any room
            assert height(module) >= height(name), (module, name)


def test_the_core_imports_no_integration():
    assert not [pair for pair in imports("raddt_layer") if pair[1].startswith("raddt_integrations")]


def test_modules_import_in_no_circle():
    needs = {module: set() for module, _ in sources()}
    for module, name in imports():
        needs[module] |= {name, name.rpartition(".")[0]} & needs.keys()
    assert len(list(TopologicalSorter(needs).static_order())) == len(needs)  # a circle raises CycleError


def test_no_module_reaches_into_the_private_names_of_another():
    def private_attributes(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
                yield node

    def is_own(node):
        return ast.unparse(node.value) in ("self", "cls", "super()")

    def defined(tree):
        names = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        names |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        return names | {node.attr for node in private_attributes(tree) if is_own(node)}

    ours = set().union(*(defined(tree) for _, tree in sources())) - {"_replace"}  # a named tuple's is public
    ours -= {"_buffers", "_parameters"}  # torch's
    for module, tree in sources():
        foreign = ours - defined(tree)
        assert not [
            ast.unparse(node) for node in private_attributes(tree) if node.attr in foreign and not is_own(node)
        ], module
    for module, name in imports():
        assert not (name.startswith("raddt") and name.rpartition(".")[2].startswith("_")), (module, name)


def test_integrations_do_not_import_each_other():
    for module, name in imports("raddt_integrations"):
        if name.startswith("raddt_integrations"):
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


MADE_FOR_THE_USER = ("Distillation", "Loop", "PiecewiseAffineController", "Report", "TrainableController")


def test_the_public_surface_is_the_listed_one():
    listed, found = set(LISTED.read_text(encoding="utf-8").splitlines()), set(surface())
    assert found == listed, "run this file, and give the upgrade step for each line that the list loses"


if __name__ == "__main__":
    LISTED.write_text("\n".join(sorted(set(surface()))) + "\n", "utf-8")
