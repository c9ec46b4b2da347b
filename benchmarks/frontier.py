"""The paths in torch operations that accelerators take. They are forced here, so that a CPU can run them too."""

import time

import torch
from common import markdown, median_seconds, parser, publish, use_one_thread
from torch.profiler import ProfilerActivity, profile

from raddt_layer import HardObliqueTree

ROWS, FEATURES, DEPTH = 4096, 16, 12


def peak_bytes(step, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())


def measure(alpha, backend, device):
    torch.manual_seed(0)
    tree = HardObliqueTree(FEATURES, 1, DEPTH, alpha=alpha, normalize=False, backend=backend, device=device)
    with torch.no_grad():
        tree.split_weight.copy_(torch.nn.functional.normalize(torch.randn_like(tree.split_weight)))
        tree.split_threshold.normal_(std=0.1)
    x = torch.randn(ROWS, FEATURES, device=device, requires_grad=True)

    def step():
        tree(x).square().mean().backward()
        return float(tree.leaf_bias.grad[0])  # waits for the device

    clock = time.process_time if torch.device(device).type == "cpu" else time.perf_counter
    return median_seconds(step, clock=clock), peak_bytes(step, device)


def main():
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--device", type=torch.device, default="cpu")
    device = arguments.parse_args().device
    use_one_thread()
    torch.set_flush_denormal(True)  # or the dense path would be slowed by them
    rows = []
    for alpha in (6.3, 20, 63, 200):
        (slow, large), (fast, small) = (measure(alpha, backend, device) for backend in ("dense", "frontier"))
        times, sizes = f"{1e3 * fast:.0f} ({1e3 * slow:.0f})", f"{small / 2**20:.0f} ({large / 2**20:.0f})"
        rows.append([device, alpha, times, f"{slow / fast:.1f}×", sizes, f"{large / small:.1f}×"])
    publish("frontier", markdown(["device", "α", "ms (dense)", "faster by", "MiB (dense)", "smaller by"], rows))


if __name__ == "__main__":
    main()
