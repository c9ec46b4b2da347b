"""A training step on a device: eager, compiled and as a CUDA graph, beside the plain formulas and an MLP."""

import time
import traceback
from functools import partial

import torch
from common import markdown, median_seconds, parser, publish
from layer_speed import FEATURES, plain_dense
from torch import nn

from raddt_layer import HardObliqueTree

CLASSES = 10
STEPS = 10  # between two synchronisations, so that the host runs ahead of the device as it does in training
WARM_UP_STEPS = 3


def checked_device(name):
    try:
        return torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise SystemExit(
            f"torch {torch.__version__} has no device {name!r} here: {str(error).splitlines()[0]}\n"
            "Install a build of torch for your GPU, or name another, as in `make gpu DEVICE=mps` or `DEVICE=cpu`."
        ) from None


def models(depths, device):
    """Each one's name, forward function and parameters."""
    mlp = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
    yield "MLP", mlp, list(mlp.parameters())
    for depth in depths:
        tree = HardObliqueTree(FEATURES, depth=depth, device=device)
        yield f"regressor, depth {depth}", tree, list(tree.parameters())
        yield f"plain formulas, depth {depth}", partial(plain_dense, tree), list(tree.parameters())
        tree = HardObliqueTree(FEATURES, min(CLASSES, 2**depth), depth, task="classification", device=device)
        yield f"classifier, depth {depth}", tree, list(tree.parameters())


def eager(forward, x, parameters):
    """A function that runs forward and backward, with the input's gradient."""
    return lambda: torch.autograd.grad(forward(x).square().mean(), [x, *parameters])


def compiled(forward, x, parameters):
    torch.compiler.reset()
    return eager(torch.compile(forward, fullgraph=True, dynamic=False), x, parameters)


def graphed(forward, x, parameters):
    step, graph, stream = eager(forward, x, parameters), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def milliseconds(step, device):
    def run():
        for _ in range(STEPS):
            step()
        torch.get_device_module(device).synchronize()

    return 1e3 * median_seconds(run, clock=time.perf_counter) / STEPS


def cell(mode, forward, x, parameters, deadline):
    if mode is graphed and not x.is_cuda:
        return "needs CUDA"
    if time.monotonic() > deadline:
        return "out of time"
    try:
        return f"{milliseconds(mode(forward, x, parameters), x.device):.3g}"
    except Exception:  # such as a missing compiler: the other cells are still worth having
        traceback.print_exc()
        return "failed"


def main():
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--device", default="cuda")
    arguments.add_argument("--check", action="store_true", help="only see whether there is such a device")
    arguments.add_argument("--rows", type=int, default=4096)
    arguments.add_argument("--depths", type=int, nargs="+", default=[4, 8, 12])
    arguments.add_argument("--seconds", type=float, default=240, help="after which no measurement starts")
    options = arguments.parse_args()
    device = checked_device(options.device)
    if options.check:
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)

    torch.manual_seed(0)
    deadline = time.monotonic() + options.seconds
    x = torch.randn(options.rows, FEATURES, device=device, requires_grad=True)
    cases = list(models(options.depths, device))
    rows = [[name] for name, _, _ in cases]
    for mode in (eager, graphed, compiled):  # compiling takes nearly all the time, so it comes last
        for row, (name, forward, parameters) in zip(rows, cases, strict=True):
            row.append(cell(mode, forward, x, parameters, deadline))
            print(f"{name}, {mode.__name__}: {row[-1]}", flush=True)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    label = f"Device: **{name}**, with torch {torch.__version__}. {options.rows:,} rows of {FEATURES} features."
    publish("device", f"{label}\n\n" + markdown(["ms a step", "eager", "CUDA graph", "`torch.compile`"], rows))


if __name__ == "__main__":
    main()
