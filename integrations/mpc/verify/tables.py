"""The tables of a printed report, each with the notes that say what it measures."""

from textwrap import fill

from ..problem.formulation import VIOLATION, Formulation
from .closed_loop import Measures
from .loop_runs import ScenarioMeasures
from .scenarios import sensor_noise
from .verdict import percent

WIDTH = 100  # of the printed report, in characters

# The label of each share among the `Measures`.
_LABELS = {
    "rmse": "RMSE, of the range",
    "excess_cost": "excess cost",
    "violating": "violating runs",
    "violating_bound": "  95 % upper bound",
    "overshoot": "  largest overshoot",
    "diverged": "diverged",
    "unsettled": "unsettled",
}
_COMPARED = ("violating", "overshoot", "offset", "diverged")  # of `ScenarioMeasures`, which has exact MPC's too


def sampled(columns: list[Measures], formulation: Formulation, tightening: float) -> str:
    """Compares the controller, the exact one and the clipped LQR."""
    line = "{:<26}{:>12}{:>12}{:>13}"
    lines = [line.format("SAMPLED, on fresh states", "controller", "exact", "clipped LQR")]
    counts = [f"{column.runs:,}" for column in columns]
    lines.append(line.format("  runs", *counts))
    for name, label in _LABELS.items():
        shares = [percent(getattr(column, name)) for column in columns]
        lines.append(line.format(f"  {label}", *shares))

    names = formulation.model.rows.names
    if len(names):
        allowed = [f"{VIOLATION * scale:.3g} for {name}" for name, scale in zip(names, formulation.scales, strict=True)]
        rule = f"A run violates if it passes a bound by more than {percent(VIOLATION)} of its scale"
        lines.append(_note(f"{rule}: {', '.join(allowed)}. Overshoots are shares of that scale too."))
    if tightening:
        lines.append(
            _note(f"The controller's RMSE is against the law with state bounds tightened by {tightening:.0%}.")
        )
    return "\n".join(lines)


def scenarios(measures: dict[str, ScenarioMeasures], formulation: Formulation) -> str:
    """Two lines for each scenario: the controller's, and exact MPC's."""
    line = "{:<30}{:>13}{:>12}{:>12}{:>14}{:>11}"
    lines = [
        line.format("SCENARIOS, in the whole loop", "excess cost", "violating", "overshoot", "final offset", "diverged")
    ]
    for name, scenario in measures.items():
        own = [percent(getattr(scenario, field)) for field in _COMPARED]
        exact = [percent(getattr(scenario, f"exact_{field}")) for field in _COMPARED]
        lines.append(line.format(f"  {name}", percent(scenario.excess_cost), *own))
        lines.append(line.format("    exact MPC", "", *exact))

    plant = formulation.plant
    assert plant is not None
    sizes = zip(plant.sensor_names, sensor_noise(formulation, plant), strict=True)
    noise = ", ".join(f"{size:.3g} for {name}" for name, size in sizes)
    note = (
        f"The table has {scenario.runs:,} runs of each. The offset is a share of the range, once nothing changes any "
        "more. It counts from the setpoint that was asked for, even if the bounds put that out of reach. The "
        f"noise comes on top of all other changes, and its standard deviation is {noise}."
    )
    lines.append(_note(note))
    return "\n".join(lines)


def _note(text: str) -> str:
    return fill(text, WIDTH, initial_indent="  ", subsequent_indent="  ", max_lines=4)
