"""Why a run kept its first policy, and what to try."""

import math

from cpi_jax._src.app.runs.hidden_state import hides_state
from cpi_jax._src.app.runs.measures import limits_of
from cpi_jax._src.app.runs.result import Result, in_units
from cpi_jax._src.app.runs.wording import gain_noun
from cpi_jax._src.gate.measures import Measured
from cpi_jax._src.gate.state import Setback
from cpi_jax._src.interfaces.algorithm import Review
from cpi_jax._src.world.checks import FEW_REWARDS, samples_of
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

NO_SIGNAL = (
    "Every rollout of the first policy had the same return, so there may be no reward signal to "
    "learn from. Try wider restarts."
)
HIDDEN = (
    " The observation seems to hide the state: earlier steps tell what comes next better than it "
    "does. Try with_memory(8), or --memory 8."
)
OFFSET_RATIO = 1000
TEST_SHARE = 0.2  # Of a budget, what a closing test can count on.
SEARCH = "a larger budget, wider restarts or another chooser"
ENDED_FIRST = {
    "converged": "The run converged first.",
    "interrupted": "The run was interrupted first.",
}
SETBACKS = {
    Setback.FROM_START: (
        "The policy that was found gains from restarts, but was not shown to do as well as the "
        'first from the start. Restart nearer to the start, as with_restart("start") does, or '
        'raise the budget. If only restarts matter, give gain_from="restart".'
    ),
    Setback.UNSEEN: (
        "The best candidate passed its test, but the table's exact values show that it is worse, "
        "through events too rare or too late for that test. Use the exact method."
    ),
    Setback.LONG_RUN: (
        "The best candidate's {gain} did not last in much longer episodes. It may make the system "
        "unstable. Give a longer warm_up and window, so that learning sees that far."
    ),
}


def advise(
    problem: MDP, review: Review, result: Result, budget: int, measured: Measured | None
) -> str:
    why = _unmet(problem, result, measured) or _cause(problem, review, result, budget)
    if review.broken:
        why += (
            f" Proposals rejected for NaN or an action that is not allowed: {review.broken}. "
            "Lower the learning rate, or mend the chooser."
        )
    if _may_hide_state(problem) and hides_state(samples_of(problem) or [], problem.layout):
        why += HIDDEN
    if review.has_candidate and review.gain > 0:
        why += " The unproved policy is the result's `candidate`, which `certify` can test."
    return why


def _unmet(problem: MDP, result: Result, measured: Measured | None) -> str | None:
    """Of a candidate that was tested, and failed on a requirement."""
    if measured is None or not measured.samples or result.stop_reason in ENDED_FIRST:
        return None
    limits = zip(limits_of(problem._requirements, measured), measured.slacks, strict=True)
    for limit, slack in limits:
        if limit.after.verdict == "met":
            continue
        found = f"The best candidate was not shown to meet {limit.text!r}"
        found += f", where it had about {limit.after.value or 0:.4g}."
        if slack.seen.mean[1] > 0:
            more = "scenarios" if problem._split else "steps"
            return f"{found} That may be enough, but a test needs more {more} to show it."
        return f"{found} Perhaps no policy can. Loosen the limit, or try a larger budget."
    return None


def _may_hide_state(problem: MDP) -> bool:
    return not problem.memory and (problem.on_host or getattr(problem, "observe", None) is not None)


def lacks_signal(problem: MDP, review: Review) -> bool:
    is_flat = bool(review.flat and not review.gain > 0) and not problem._requirements
    if not is_flat or _shared_offset(problem) is not None:
        return False
    # A steady rule may have one return, where other actions have many rewards.
    samples = [] if isinstance(problem, TabularMDP) else samples_of(problem) or []
    return len({float(x) for sample in samples for x in sample.rewards}) <= FEW_REWARDS


def _cause(problem: MDP, review: Review, result: Result, budget: int) -> str:
    gain, error, worst, steps = map(float, (review.gain, review.error, review.worst, review.steps))
    noun = gain_noun(result)
    found = f"The best candidate had an estimated {noun} of {gain:.3g} ± {2 * error:.2g}"
    if result.stop_reason in ENDED_FIRST:
        return ENDED_FIRST[result.stop_reason]
    if (offset := _shared_offset(problem)) is not None:
        return (
            f"The {result.objective}s share an offset of about {offset:.3g}, in which float32 "
            "loses their differences. Subtract it: if episodes all last equally long, the best "
            "policy stays the same."
        )
    if review.setback == Setback.FROM_START or (review.setback and gain > 0):
        return SETBACKS[Setback(int(review.setback))].format(gain=noun)
    if review.broken and not gain > 2 * error:
        return "The learner failed."
    if math.isnan(gain):
        return f"No other policy was proposed that the budget could test. Try {SEARCH}."
    if not problem.bounded and review.rare_loss:
        loss = f"lost {-worst:.3g} in one episode"
        return f"{found}, and {loss}. Such a rare loss can outweigh any {noun}."
    if gain < -2 * error:
        return (
            f"The learner failed to match the first policy. {found}, so no test would pass "
            f"it. Try {SEARCH}."
        )
    if gain <= 2 * error:
        return (
            f"{found}, which may be mere noise. Either the first policy is nearly the best, or "
            f"the learner needs {SEARCH}."
        )
    if (
        problem._split
        and (result.certificate and result.certificate.scenarios) == problem._split.testing.size
    ):
        return (
            f"{found}, which the {problem._split.testing.size:,} held-out scenarios could not "
            "show. More steps will hardly help: a test needs more scenarios, or shorter ones."
        )
    why = (
        f"{found}, but a test would need about {steps:.1e} steps to show it. Try a budget of "
        f"{_rounded_up(max(steps / TEST_SHARE, 2 * budget)):.0e}."
    )
    if problem.bounded:
        width = float(problem.return_width())
        why += (
            f" A test pays for the whole range of returns, {width:.4g}: narrow it, or use floored "
            "evidence."
        )
    if problem.average:
        why += " A shorter warm-up and window make each episode cheaper."
    if result.certificate and result.certificate.start_loss_at_most is not None:
        why += " A wider start margin is easier to keep."
    return why


def _rounded_up(steps: float) -> float:
    unit = 10 ** math.floor(math.log10(steps))
    return math.ceil(steps / unit) * unit


def _shared_offset(problem: MDP) -> float | None:
    """What all rewards or costs have in common, if float32 loses their differences in it."""
    ends = getattr(problem, "reward_range", None)
    if isinstance(problem, TabularMDP):
        ends = in_units(problem, tuple(problem.lasting_rewards))
    low, high = map(float, ends or (0, 0))
    offset = min(low, high, key=abs)
    return offset if 0 < OFFSET_RATIO * (high - low) < abs(offset) else None
