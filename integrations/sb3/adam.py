"""Adam for networks so small that the Python around an update takes longer than the update."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_OPTIONS = {"lr", "betas", "eps", "weight_decay", "maximize"}
_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a number would be made a tensor for each count anew


class LeanAdam(torch.optim.Adam):
    """`Adam(fused=True)`, with the same state and results. It calls torch's kernel once a group, and little else."""

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, fused=True, **options)
        self._step_supports_amp_scaling = False  # so a GradScaler unscales the gradients itself

    @staticmethod
    def accepts(options: Mapping[str, Any]) -> bool:
        """Whether it knows these arguments of Adam."""
        return options.keys() <= _OPTIONS

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none=False)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        with torch.no_grad():
            for group in self.param_groups:
                self._update(group)
        return loss

    def _update(self, group: dict[str, Any]) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return
        states = [self.state[parameter] or self._start(parameter) for parameter in parameters]
        counts = [state["step"] for state in states]
        torch._foreach_add_(counts, _ONE, alpha=1.0)
        beta1, beta2 = group["betas"]
        torch._fused_adam_(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            counts,
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
        )

    def _start(self, parameter: Tensor) -> dict[str, Tensor]:
        """The state of a parameter that has its first gradient."""
        state = self.state[parameter]
        state["step"] = parameter.new_zeros((), dtype=torch.float32)
        state["exp_avg"] = torch.zeros_like(parameter)
        state["exp_avg_sq"] = torch.zeros_like(parameter)
        return state
