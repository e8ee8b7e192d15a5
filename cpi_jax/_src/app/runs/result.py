"""What a run returns to the user: plain numbers, in their own units."""

import dataclasses
import importlib
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from cpi_jax._src.app.runs import wording
from cpi_jax._src.app.runs.measures import Interval, Limit, Metric
from cpi_jax._src.base.errors import InputError, check_count
from cpi_jax._src.gate.world import COUNTED_TAIL
from cpi_jax._src.methods.driver import Curve
from cpi_jax._src.policies.plans import plan_of
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.runtime.plan import Member, PlanAgent
from cpi_jax._src.runtime.rules import Rule
from cpi_jax._src.runtime.tables import TableAgent
from cpi_jax._src.stats.bounded import Evidence
from cpi_jax._src.stats.floored import Floored
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import Label
from cpi_jax._src.world.terms import Terms

if TYPE_CHECKING:
    import pandas


@dataclasses.dataclass(frozen=True, kw_only=True)
class Certificate:
    """What holds with probability at least 1 − `delta`. `str(certificate)` says it in words.

    Attributes:
        delta: the probability that any of its claims is false.
        objective: "reward", or "cost". A gain is then a saving.
        gain_at_least, gain_from: a lower bound on the gain over the first policy, from "start"
            (in J_D) or from "restart" (in J_μ).
        start_gain_at_least: the same in J_D, whatever `gain_from` is.
        first_order_gain_at_most: an upper bound on the slope of J_μ towards any other policy.
        start_loss_at_most: an upper bound on the loss in J_D against the first policy.
        updates: how many led to this policy. None from `certify`, where the baseline is the first.
        restart: μ, in words.
        evidence: "finite-sample", or "floored" if no range is assumed.
        return_range: the bounds on returns that finite-sample evidence assumes.
        floor, unseen_share: for floored evidence: at most that share of episodes gain less than the
            floor, and `gain_at_least` counts them as gaining the floor.
        break_even: how much more those episodes would have to lose, on average, to cancel it.
        start_floor, start_unseen_share: the same for `start_gain_at_least`.
        horizon, warm_up, window: the steps that count, unless all do.
        whole_episodes: the simulator ends each episode, and any horizon is its own time limit.
        assumptions: sentences on what else it rests on, for this problem and these policies.
        counted_steps: the steps of a discounted return that floored evidence is about.
        looked_ahead: under an average, the length of the episodes that did not contradict it.
        requirements: for each, its `text`, and a `value` and a `verdict` both `before` and `after`.
        scenarios, repeats: how many held-out scenarios were tested, and the episodes on each.
        share_won_at_least: with too few of them for a mean, the share of new ones that gain.
        tests_on_scenarios: how many tests are known to have used them. `delta` is the sum of all.
    """

    delta: float
    gain_at_least: float
    first_order_gain_at_most: float | None
    start_loss_at_most: float | None
    updates: int | None
    restart: str
    return_range: Interval | None
    gain_from: str = "restart"
    objective: str = "reward"
    start_gain_at_least: float | None = None
    evidence: str = Evidence.label
    floor: float | None = None
    unseen_share: float | None = None
    break_even: float | None = None
    start_floor: float | None = None
    start_unseen_share: float | None = None
    horizon: int | None = None
    warm_up: int | None = None
    window: int | None = None
    counted_steps: int | None = None
    looked_ahead: int | None = None
    whole_episodes: bool = False
    assumptions: tuple[str, ...] = ()
    requirements: tuple[Limit, ...] = ()
    scenarios: int | None = None
    repeats: int | None = None
    share_won_at_least: float | None = None
    tests_on_scenarios: int = 1

    def __str__(self) -> str:
        return wording.describe_certificate(self)

    def _to_dict(self) -> dict[str, Any]:
        return plain(self) | {"statement": str(self)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update:
    """One policy that was accepted.

    Attributes:
        start_return, restart_return: exact on a table. Otherwise an estimate, or NaN if no test or
            learner made one. In a sweep they are the curve's.
        gain_at_least, over, gain_from: a bound on its gain over the "previous" policy or over the
            "first", from "start" or from "restart".
        floor: that of the bound, if the evidence is floored.
    """

    simulator_steps: int
    restart_return: float
    alpha: float | None
    gain_at_least: float | None
    start_return: float = math.nan
    over: str = "previous"
    gain_from: str = "restart"
    floor: float | None = None


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What came of `tune`.

    Attributes:
        before, after: the rule's parameters as it was written, and the best that were found.
        returned: what the result's policy is: the tuned "rule", a "network" that went on from it,
            or the "first" policy. The certificate is about that alone.
        rule_gain, network_gain: estimates from the last selection, or None if there was none.
    """

    before: dict[str, Any]
    after: dict[str, Any]
    returned: str
    rule_gain: float | None
    network_gain: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A policy's returns, and its gains over a baseline if there is one.

    A value is exact if its interval is None.

    Attributes:
        start_return, restart_return: J_D and J_μ: from the start and the restart distribution.
        start_gain, restart_gain: over the baseline. Each of these four has an `_interval`.
        metrics: for each by name, its mean `before` and `after`, each with an `_interval`.
        scenarios: how many held-out scenarios the figures are from.
        warnings: sentences on anything that casts doubt on these figures.
        objective: "reward", or "cost". Returns and values are then expected costs, and a gain is
            a saving.
        horizon, cut_share: the cap on an episode's steps, if any, and the share of the policy's
            episodes from the start that reached it.
        counted_steps: without a range, sampled discounted returns count only so many steps.
        warm_up, window: under an average, figures are per step. Sampled ones are over this window,
            and exact ones are for the long run.
        evidence, unseen_share: of the intervals. Floored ones count episodes beyond all that were
            seen, which are at most that share, as less extreme than they may be.
        evaluation_steps: simulator steps that went into these figures.
        states, actions, probabilities, values: on a table, its labels, the policy as a
            `[states, actions]` array, and the exact value of each state.
        terminal_states: on a table, the states that have no actions.
        schedule: for a policy over a horizon, `[steps, states]`, the position of each action.
            `probabilities` is then its first step.
        step_probabilities: `[steps, states, actions]`, in its place if that policy is stochastic.
    """

    start_return: float
    restart_return: float
    start_gain: float | None = None
    restart_gain: float | None = None
    start_return_interval: Interval | None = None
    restart_return_interval: Interval | None = None
    start_gain_interval: Interval | None = None
    restart_gain_interval: Interval | None = None
    metrics: dict[str, Metric] | None = None
    scenarios: int | None = None
    evaluation_steps: int = 0
    objective: str = "reward"
    horizon: int | None = None
    cut_share: float | None = None
    counted_steps: int | None = None
    warm_up: int | None = None
    window: int | None = None
    evidence: str | None = None
    unseen_share: float | None = None
    warnings: tuple[str, ...] = ()
    states: tuple[Label, ...] | None = dataclasses.field(default=None, repr=False)
    actions: tuple[Label, ...] | None = dataclasses.field(default=None, repr=False)
    probabilities: np.ndarray | None = dataclasses.field(default=None, repr=False)
    values: np.ndarray | None = dataclasses.field(default=None, repr=False)
    terminal_states: tuple[Label, ...] | None = dataclasses.field(default=None, repr=False)
    schedule: np.ndarray | None = dataclasses.field(default=None, repr=False)
    step_probabilities: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def __str__(self) -> str:
        return wording.describe_evaluation(self)

    def actions_at(self, state: Label, *, step: int | None = None) -> dict[Label, float]:
        """On a table, what the policy does in a state, all by label.

        Args:
            state: one of `states`.
            step: counted from 0. It is needed if the policy depends on the step.

        Returns:
            The probability of each action that it may take. It is empty in a terminal state.
        """
        if not (self.states and self.actions) or self.probabilities is None:
            raise InputError("Only an exact result on a table has labels. Use `policy.act`.")
        if state not in self.states:
            raise InputError(f"There is no state {state!r}. The first is {self.states[0]!r}.")
        place = self.states.index(state)
        row, timed = self.probabilities[place], self.schedule
        timed = self.step_probabilities if timed is None else timed
        if timed is not None and row.any():
            row = timed[check_count("step", step, 0, len(timed) - 1), place]
            row = row if row.ndim else np.arange(len(self.actions)) == row
        return {self.actions[action]: float(row[action]) for action in np.flatnonzero(row)}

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
    """The outcome of `solve`. The gains are over the first policy. `print` gives a report.

    Attributes:
        policy: use it through `agent()` or its own `act`, or `export` the result.
        candidate: the best policy that was found but not proved, or None. `certify` can test it.
        history: each policy that was accepted: `simulator_steps`, `start_return`, `restart_return`,
            `alpha`, and its `gain_at_least`, with that bound's `over`, `gain_from` and `floor`.
        stop_reason: "converged", "stalled", "budget", "iterations" or "interrupted"; or, for a
            saved `Run`, "failed".
        simulator_steps: those of learning, selecting and testing. With `evaluation_steps`, they are
            within the budget.
        certificate: None for a method that certifies nothing.
        advice: if `cpi` kept the first policy, why, and what to try.
        tuning: with `tune`, the parameters `before` and `after`, which policy was `returned`, and
            estimates of the `rule_gain` and the `network_gain`.
        settings: the seed, budget, discount and the method's options.
        error_bound, converged: from the exact method.
        distance_to_optimal: on a table, the exact J_D(π*) − J_D(π).
        mismatch, distance_at_most: on a table, ‖d_{π*,D}/d_{π,μ}‖∞ and Theorem 6.2's bound on that
            distance. None if π never visits a state that π* needs.
        occupancy: on a table, d_{π,μ} where episodes have not ended.
    """

    method: str
    policy: Policy = dataclasses.field(repr=False)
    stop_reason: str
    simulator_steps: int
    certificate: Certificate | None
    history: tuple[Update, ...] = dataclasses.field(repr=False)
    settings: dict[str, Any] = dataclasses.field(repr=False)
    advice: str | None = None
    tuning: Tuning | None = None
    error_bound: float | None = None
    converged: bool | None = None
    distance_to_optimal: float | None = None
    mismatch: float | None = None
    distance_at_most: float | None = None
    occupancy: np.ndarray | None = dataclasses.field(default=None, repr=False)
    candidate: Policy | None = dataclasses.field(default=None, repr=False)
    _curve: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    _rule_record: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    _episodes: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    _tests: list[dict[str, Any]] = dataclasses.field(default_factory=list, repr=False)
    _rules: dict[int, Rule] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def parameters(self) -> dict[str, Any] | None:
        """With `tune`, the tuned values; or the rule's own, if nothing was proved better."""
        if self.tuning is None:
            return None
        return self.tuning.before if self.tuning.returned == "first" else self.tuning.after

    def agent(self, *, seed: int | None = None) -> PlanAgent | TableAgent:
        """The policy, ready for a loop of your own. It counts steps, and holds all memory.

        Args:
            seed: it decides the policy's random choices, if it makes any.

        Returns:
            An agent. Call its `reset()` before each episode, and `act(observation)` at each step,
            with `mask=` if the problem has masks and the observation does not hold them. On a
            table, states and actions are its labels.
        """
        if self.probabilities is not None:
            return self._table_agent(seed)
        plan = plan_of(self.policy, self.policy._layout or Layout((), self.policy.space.slots))
        for member in plan.members:
            if "rule" in member:
                member["rule"] = self._deployed(member, plan.layout)
        return PlanAgent(plan, seed).deploy()

    def _deployed(self, member: Member, layout: Layout) -> Rule:
        """The same for every agent, so that none begins with what another left in it."""
        tested = member["rule"]
        if id(tested.source) not in self._rules:
            rule = Rule(tested.source, member["parameters"])
            rule.memory.is_used = tested.memory.is_used
            rule.memory.keeps_logs = tested.memory.keeps_logs
            if self._rule_record and not self._rules:
                rule.check(self._rule_record, layout)
            self._rules[id(tested.source)] = rule
        return self._rules[id(tested.source)]

    def _table_agent(self, seed: int | None = None) -> TableAgent:
        states, actions, rows = self.states, self.actions, self.probabilities
        assert states and actions and rows is not None  # noqa: PT018
        acting, tables = np.flatnonzero(rows.any(1)), self.step_probabilities
        if self.schedule is not None:
            tables = 1.0 * (self.schedule[..., None] == np.arange(len(actions)))
        entries = [
            {states[s]: {actions[a]: float(t[s, a]) for a in np.flatnonzero(t[s])} for s in acting}
            for t in (rows[None] if tables is None else tables)
        ]
        return TableAgent(entries, None if tables is None else len(tables), seed)

    @property
    def curve(self) -> "pandas.DataFrame":
        """A row for each round, with NaN where a figure does not apply.

        `steps` are those so far. `learner_return` and `entropy` are from the learner's rollouts,
        which begin at restarts and explore, and `kl` is the size of its last update.
        `accepted_return` and `gain_at_least` are of the accepted policy, from where the
        certificate's gain is. `alpha` is the step that the round took.
        """
        import pandas  # Slow to import.

        return pandas.DataFrame(self._curve, columns=list(Curve.__dataclass_fields__))

    def to_dict(self) -> dict[str, Any]:
        private = [name for name in vars(self) if name.startswith("_")]
        fields = self._json_fields(omit=("policy", "occupancy", "candidate", *private))
        certificate = self.certificate and self.certificate._to_dict()
        fields |= {"parameters": plain(self.parameters)} if self.tuning else {}
        return fields | {"certificate": certificate, "has_candidate": self.candidate is not None}

    def __str__(self) -> str:
        return wording.describe_result(self)

    def _repr_html_(self) -> str:
        # The page is drawn from a result, so it cannot be imported before this.
        return importlib.import_module("cpi_jax._src.app.pages.page").framed(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The outcome of `certify`. Gains are over the baseline. `print` gives a report.

    Attributes:
        verdict: "better" if the gain is shown to exceed `margin`, "worse" if it is shown to fall
            short of it, and otherwise "undecided". To be "better" the candidate must also be shown
            to meet every requirement, and if it is shown to break one it is "worse".
        certificate: its `gain_at_least` holds whatever the verdict, together with `gain_at_most`.
        gain: an estimate. With a range it leans towards the verdict, since the test stops there.
        ceiling: for floored evidence, what `gain_at_most` counts any rarer, larger gain as.
        pairs: how many pairs of episodes were run.
        steps_needed: if undecided, about how many steps a verdict would take.
        metrics: as for an `Evaluation`.
    """

    verdict: str
    certificate: Certificate
    margin: float
    gain: float | None
    gain_at_most: float
    pairs: int
    simulator_steps: int
    steps_needed: float | None
    ceiling: float | None = None
    metrics: dict[str, Metric] | None = None
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return wording.describe_comparison(self)

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON types, as `--json` prints them."""
        return plain(self) | {"certificate": self.certificate._to_dict()}


def in_units(problem: MDP | Terms, value: Any) -> Any:
    """A return, or a range of returns, as the user counts: negated if that is in costs."""
    if objective_of(problem) == "reward":
        return value
    return (0 - value[1], 0 - value[0]) if isinstance(value, tuple) else 0 - value


def objective_of(problem: MDP | Terms) -> str:
    return "cost" if problem.costs else "reward"


def evidence_of(problem: MDP | Terms) -> str:
    return Evidence.label if problem.bounded else Floored.label


def counted_steps_of(problem: MDP | Terms, has_requirements: bool = False) -> int | None:
    """Where a sampled return is cut, if it is discounted and has no range to bound its tail."""
    has_end = problem.horizon or problem.window or problem.counts_whole_episodes
    if has_end or (problem.bounded and not has_requirements):
        return None
    return math.ceil(math.log(COUNTED_TAIL) / math.log(max(float(problem.discount), 1e-9)))


def terms_of(problem: MDP | Terms) -> dict[str, Any]:
    """The fields that say what a figure measures."""
    steps = {name: getattr(problem, name) for name in ("horizon", "warm_up", "window")}
    return {"objective": objective_of(problem)} | steps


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
