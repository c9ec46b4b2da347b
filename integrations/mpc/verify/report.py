"""The report on a controller, and how it prints: a verdict, tables, and the notes that say what those measure."""

import math
from dataclasses import dataclass, field
from itertools import compress
from textwrap import fill
from typing import TYPE_CHECKING, Any

from .. import migrations
from ..problem.formulation import VIOLATION, Formulation, Problem, formulation_of
from .plots import Paths, Responses, plot_paths, plot_responses
from .proofs.claims import Claim
from .scenarios import ScenarioMeasures, sensor_noise
from .starts import Measures
from .verdict import headline, percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH = 100  # of the printed report, in characters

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
_SIZE = "largest jump"  # a claim that says how large something is, and guarantees nothing


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """How a controller behaves in closed loop, and what is proved about it. It prints as a verdict and tables.

    Attributes:
        controller: the controller's `Measures`, on runs from sampled states.
        exact: the exact controller's, on the first of those states. Without a `law` it has no runs.
        lqr: those of the LQR with its input clipped, as a baseline. With a `cost` or `u_values` it has no runs.
        claims: each `Claim` about the exported float32 tables. The keys are "input bounds", "local stability",
            "largest jump" and, if there are any, "state bounds". Where those are not proved, a weaker claim may be:
            "state bounds, from a known start", "state bounds, given the true state" or "state bounds, for one step".
        tightening: 0, but in a stored report of a controller whose labels had their state bounds tightened by this
            share. Its RMSE is against that law.
        nbytes: the size of the C's tables.
        multiply_adds: the work of the C's `NAME_predict`, in the worst case. `NAME_step` adds the filter, and the
            search for the nearest setpoint that the plant can hold.
        misses: in words, each way in which the controller is outside its tolerance. If the runs show none but are
            too few to rule one out, it holds the doubts, each of which begins with "not known".
        scenarios: the `ScenarioMeasures` of the whole loop, by the names that are printed. A `ControlLaw` has them only
            with references.
        solves: the calls of a `ControlLaw`'s law, with those of its constructor. None for a `LinearMPC`.

    Note:
        Only what the exact controller does better counts as a miss, in the run from the same start. If both pass a
        bound, the controller is blamed for how much further it passes each, and the run counts against `max_violating`
        if this is over 1 % of the bound's scale. An offset counts if it is above 1.1 times the exact controller's, plus
        0.1 % of the range. A loop that diverges in most runs of a scenario misses, whatever the exact controller does.

        With a `cost`, a run has an offset only where the law's comes to rest, if it ends more than 1 % of a state's
        range from there and its steps cost more. Without a `law`, every passed bound and every diverging run counts.

        The verdict is "not known" unless the runs show, with 95 % confidence, that the excess cost and the share of
        violating runs are within the tolerance, and that under 0.5 % of runs fail in a way that none has shown.
    """

    controller: Measures
    exact: Measures
    lqr: Measures
    claims: dict[str, Claim]
    tightening: float
    nbytes: int
    multiply_adds: int
    misses: tuple[str, ...]
    scenarios: dict[str, ScenarioMeasures] = field(default_factory=dict)
    solves: int | None = field(default=None, kw_only=True)
    _problem: Problem = field(kw_only=True)
    _paths: Paths = field(kw_only=True)  # empty if there are responses
    _responses: Responses | None = field(default=None, kw_only=True)
    _summary: str = field(default="", kw_only=True)  # of a pass
    _claims_on: str = field(default="the model", kw_only=True)
    _remarks: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def meets_tolerance(self) -> bool:
        """The verdict: whether there are no `misses`."""
        return not self.misses

    def plot_trajectories(self) -> "Figure":
        """Runs beside the exact controller's, in the plant's own units and with the bounds. Failing ones are preferred.

        With setpoints, disturbances or another plant, it shows one run of each scenario, the first of which is a step
        response. Otherwise it shows a few runs from sampled states, which end at the guard if there is one.
        """
        if self._responses is not None:
            return plot_responses(self._responses)
        return plot_paths(formulation_of(self._problem), self._paths)

    def __repr__(self) -> str:
        verdict = f"*** {headline(self.misses)} ***" if self.misses else f"Within tolerance. {self._summary}"
        formulation = formulation_of(self._problem)
        sections = [fill(text, _WIDTH) for text in (verdict, *self._remarks)]
        if self.scenarios:
            sections.append(_scenario_table(self.scenarios, formulation))
        sections.append(_sampled_table([self.controller, self.exact, self.lqr], formulation, self.tightening))
        sections += _claim_sections(self.claims, self._claims_on)
        sections.append(f"{self.nbytes:,} bytes of tables; at most {self.multiply_adds} multiply-adds a call.")
        return "\n\n".join(sections)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.report_state(state))


def _sampled_table(columns: list[Measures], formulation: Formulation, tightening: float) -> str:
    """Compares the controller, the exact one and the clipped LQR, as far as they have runs."""
    has_runs = [column.runs > 0 for column in columns]
    line = "".join(["{:<26}", *compress(["{:>12}", "{:>12}", "{:>13}"], has_runs)])
    lines = [line.format("SAMPLED, on fresh states", *compress(["controller", "exact", "clipped LQR"], has_runs))]
    columns = list(compress(columns, has_runs))
    lines.append(line.format("  runs", *(f"{column.runs:,}" for column in columns)))
    for name, label in _LABELS.items():
        lines.append(line.format(f"  {label}", *(percent(getattr(column, name)) for column in columns)))

    names = formulation.model.rows.names
    if len(names):
        allowed = [f"{VIOLATION * scale:.3g} for {name}" for name, scale in zip(names, formulation.scales, strict=True)]
        rule = f"A run violates if it passes a bound by more than {percent(VIOLATION)} of its scale"
        lines.append(_note(f"{rule}: {', '.join(allowed)}. Overshoots are shares of that scale too."))
    if tightening:
        tightened = f"The controller's RMSE is against the law with state bounds tightened by {tightening:.0%}."
        lines.append(_note(tightened))
    return "\n".join(lines)


def _scenario_table(measures: dict[str, ScenarioMeasures], formulation: Formulation) -> str:
    """Two lines for each scenario: the controller's, and exact MPC's."""
    line = "{:<30}{:>13}{:>12}{:>12}{:>14}{:>11}"
    titles = ("SCENARIOS, in the whole loop", "excess cost", "violating", "overshoot", "final offset", "diverged")
    lines = [line.format(*titles)]
    for name, scenario in measures.items():
        own = [percent(getattr(scenario, field)) for field in _COMPARED]
        exact = [percent(getattr(scenario, f"exact_{field}")) for field in _COMPARED]
        lines.append(line.format(f"  {name}", percent(scenario.excess_cost), *own))
        if not math.isnan(scenario.exact_violating):
            lines.append(line.format("    exact MPC", "", *exact))

    plant = formulation.plant
    if plant is None:
        note = f"The controller made {scenario.runs:,} runs of each, from rest."
        if formulation.has_law:
            note += (
                " Cost and offset are of the few that exact MPC made too. The offset is the distance from where "
                "that comes to rest, as a share of the states' ranges."
            )
        return "\n".join([*lines, _note(note)])
    sizes = zip(plant.sensor_names, sensor_noise(formulation, plant), strict=True)
    noise = ", ".join(f"{size:.3g} for {name}" for name, size in sizes)
    note = (
        f"The table has {scenario.runs:,} runs of each. The offset is a share of the range, once nothing changes any "
        "more. It counts from the setpoint that was asked for, even if the bounds put that out of reach. The "
        f"noise comes on top of all other changes, and its standard deviation is {noise}."
    )
    return "\n".join([*lines, _note(note)])


def _note(text: str) -> str:
    return fill(text, _WIDTH, initial_indent="  ", subsequent_indent="  ", max_lines=4)


def _claim_sections(claims: dict[str, Claim], about: str) -> list[str]:
    titles = ("MEASURED, over all states", f"PROVED, for the float32 tables on {about}", f"NOT PROVED, on {about}")
    sections = measured, proved, not_proved = [[title] for title in titles]
    for name, claim in claims.items():
        lines = measured if name == _SIZE else proved if claim.proved else not_proved
        lines.append(fill(f"{name}: {claim.text}", _WIDTH, initial_indent="  ", subsequent_indent="    "))
    return ["\n".join(lines) for lines in sections if len(lines) > 1]
