"""What a run returns to the user: plain numbers, in their own units."""

import dataclasses
import decimal
import math
from typing import Any

import numpy as np

from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.problem.mdp import MDP
from cpi_jax._src.problem.table import Label, TabularMDP

Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Certificate:
    """What holds with probability at least 1 − `delta`. `str(certificate)` says it in words.

    Attributes:
        gain_at_least: a lower bound on the gain in J_μ over the first policy.
        first_order_gain_at_most: an upper bound on the slope of J_μ towards any other policy.
        start_loss_at_most: an upper bound on the loss in J_D against the first policy.
        restart: μ, in words.
        return_range: the bounds on returns that the proof assumes.
    """

    delta: float
    gain_at_least: float
    first_order_gain_at_most: float | None
    start_loss_at_most: float | None
    updates: int
    restart: str
    return_range: Interval
    objective: str = "reward"

    def __str__(self) -> str:
        noun, better, worse = (
            ("cost", "lowered", "rose")
            if self.objective == "cost"
            else ("return", "raised", "fell")
        )
        claims = [
            f"every update {better} the {noun} from the restart distribution, in all by at least "
            + rounded(self.gain_at_least, down=True)
            if self.updates
            else "no update was made: the policy is the first policy"
        ]
        if self.start_loss_at_most is not None:
            loss = rounded(self.start_loss_at_most, down=False)
            claims.append(
                f"the {noun} from the start distribution {worse} by less than {loss}, if at all"
            )
        if self.first_order_gain_at_most is not None:
            slope = rounded(self.first_order_gain_at_most, down=False)
            claims.append(
                f"the first-order gain that is left (the steepest slope of the {noun} towards any "
                f"other policy) is at most {slope}"
            )
        low, high = self.return_range
        sure = decimal.Decimal(1) - decimal.Decimal(repr(self.delta))
        return "\n".join(
            [
                f"With probability at least {sure}:",
                *(f"  - {claim}" for claim in claims),
                f"The restart distribution is {self.restart}.",
                "This assumes that the simulator is true to the real system, that its states can "
                f"be copied, and that every {noun} lies in [{low:.6g}, {high:.6g}].",
            ]
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update:
    """One change of policy. `restart_return` is exact on a table, and otherwise an estimate."""

    simulator_steps: int
    restart_return: float
    alpha: float | None
    gain_at_least: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A policy's returns, and its gains over a baseline if there is one.

    A value is exact if its interval is None.

    Attributes:
        objective: "reward", or "cost" for a table of costs. Returns and values are then expected
            costs, and a gain is a fall in cost.
        evaluation_steps: simulator steps that went into these figures.
        states, actions, probabilities, values: on a table, its labels, the policy as a
            `[states, actions]` array, and the exact value of each state.
        terminal_states: on a table, the states that have no actions.
        schedule: for a policy over a horizon, `[steps, states]`, the position of each action.
            `probabilities` is then its first step.
    """

    start_return: float
    restart_return: float
    start_gain: float | None = None
    restart_gain: float | None = None
    start_return_interval: Interval | None = None
    restart_return_interval: Interval | None = None
    start_gain_interval: Interval | None = None
    restart_gain_interval: Interval | None = None
    evaluation_steps: int = 0
    objective: str = "reward"
    states: tuple[Label, ...] | None = dataclasses.field(default=None, repr=False)
    actions: tuple[Label, ...] | None = dataclasses.field(default=None, repr=False)
    probabilities: np.ndarray | None = dataclasses.field(default=None, repr=False)
    values: np.ndarray | None = dataclasses.field(default=None, repr=False)
    terminal_states: tuple[Label, ...] | None = dataclasses.field(default=None, repr=False)
    schedule: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON types, as `--json` prints them."""
        return self._json_fields()

    def _json_fields(self, omit: tuple[str, ...] = ()) -> dict[str, Any]:
        fields = {
            k: value for k, value in vars(self).items() if value is not None and k not in omit
        }
        if "probabilities" in fields:
            fields["policy"] = fields.pop("probabilities")
        return plain({"simulator_steps": self.evaluation_steps} | fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result(Evaluation):
    """The outcome of `solve`. The gains are over the first policy.

    Attributes:
        stop_reason: "converged", "stalled", "budget", "iterations" or "interrupted".
        simulator_steps: the steps charged to the budget. Evaluation is counted apart.
        certificate: None for a method that certifies nothing.
        settings: the seed, budget, discount and the method's options.
        error_bound, converged: from the exact method.
        distance_to_optimal: on a table, the exact J_D(π*) − J_D(π).
        mismatch, distance_at_most: on a table, ‖d_{π*,D}/d_{π,μ}‖∞ and Theorem 6.2's bound on that
            distance. None if π never visits a state that π* needs.
        occupancy: d_{π,μ} where episodes have not ended. On a table, a weight for each state;
            otherwise a sample, as the first two numbers of each observation.
    """

    method: str
    policy: Policy = dataclasses.field(repr=False)
    stop_reason: str
    simulator_steps: int
    certificate: Certificate | None
    history: tuple[Update, ...] = dataclasses.field(repr=False)
    settings: dict[str, Any] = dataclasses.field(repr=False)
    warnings: tuple[str, ...] = ()
    error_bound: float | None = None
    converged: bool | None = None
    distance_to_optimal: float | None = None
    mismatch: float | None = None
    distance_at_most: float | None = None
    occupancy: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        fields = self._json_fields(omit=("policy", "occupancy"))
        if self.certificate is None:
            return fields | {"certificate": None}
        fields["certificate"]["statement"] = str(self.certificate)
        return fields


def in_units(problem: MDP, value: Any) -> Any:
    """A return, or a range of returns, as the user counts: negated on a table of costs."""
    if objective_of(problem) == "reward":
        return value
    return (0 - value[1], 0 - value[0]) if isinstance(value, tuple) else 0 - value


def objective_of(problem: MDP) -> str:
    return "cost" if isinstance(problem, TabularMDP) and problem.costs else "reward"


def plain(value: Any) -> Any:
    """`value` in JSON's types. JSON has no NaN or ∞, so they become None."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist() if np.isfinite(value).all() else plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def rounded(bound: float, *, down: bool, digits: int = 4) -> str:
    """A bound for print, rounded to the side on which it stays true."""
    context = decimal.Context(digits, decimal.ROUND_FLOOR if down else decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(repr(bound))):.{digits}g}"
