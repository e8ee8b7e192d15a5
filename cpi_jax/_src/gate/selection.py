"""Picks the candidate to test, on common random numbers. It spends no δ, and proves nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cpi_jax._src.base.control import each, loop, xp
from cpi_jax._src.base.pytree import f32, i32, select
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.returns import Returns, Source
from cpi_jax._src.gate.headroom import Headroom, slack_of
from cpi_jax._src.gate.outlook import Outlook
from cpi_jax._src.gate.testing import Claim
from cpi_jax._src.gate.world import World
from cpi_jax._src.interfaces.judge import Proposal
from cpi_jax._src.policies.policy import Improvable, Policy
from cpi_jax._src.stats.moments import Moments
from cpi_jax._src.world.faults import Fault

LARGEST_ALPHA = 1.0
CLEARLY, SAFELY = 1.5, 1.0  # Standard errors: to be better, and to pass a test of requirements.
NOTABLY = 0.01  # Of a tuned rule's gain: what a network must add to take its place.
FIRST_RETREAT = 1 / 8  # With requirements, 1 − α begins at this and doubles.
HELD, TUNED, AS_PROPOSED, LIKELIEST, PARTIAL = range(5)  # The turns, in order. The last repeats.


class Candidate(NamedTuple):
    """`unproved` is false once it has been accepted."""

    policy: Improvable
    alpha: Any
    exists: Any
    unproved: Any


class Selection(NamedTuple):
    """The best candidate, its outlook on the first claim, and whether it clearly fails any.

    Attributes:
        baseline: the returns of the first claim's baseline.
        rare_loss: the worst episode of any candidate that would have gained but for that one.
        broken: how many candidates gave NaN or an action that is not allowed.
        rivals: the best gains of the rule alone and of any other candidate, or NaN.
    """

    best: Candidate
    is_new: Any
    outlook: Outlook
    fails: Any
    baseline: Moments
    rare_loss: Any
    broken: Any
    rivals: Any

    @staticmethod
    def of(held: Candidate, outlook: Outlook) -> "Selection":
        """Before any episode."""
        no, rivals = xp.array(False), f32([xp.nan] * 2)
        return Selection(held, no, outlook, no, Moments.empty(), f32(xp.inf), i32(0), rivals)


class _Search(NamedTuple):
    found: Selection
    values: Any  # The best candidate's, from the first claim's source.
    safety: Any  # And how surely it would pass a test of requirements, up to `SAFELY`.
    turn: Any
    alpha: Any
    likeliest: Any
    going: Any
    meter: Meter


def select_best(
    world: World,
    claims: Sequence[Claim],
    held: Candidate,
    proposal: Proposal,
    episodes: Any,
    smallest_alpha: float,
    before: Outlook,
    meter: Meter,
) -> tuple[Selection, Meter]:
    """Try the `held` one, any tuned rule, the proposal, its likeliest actions, then smaller steps.

    A later full step wins unless it is clearly worse. A partial one must be clearly better, and so
    must any that would take the place of a tuned rule, which is simpler. With requirements, the one
    that is surer to pass wins, unless both are sure enough.
    """
    key, meter = meter.split()
    allowance = meter.affordable(2**30, 6 * len(claims))
    sources = [
        (world.by_scenario(world.on_scenarios(claim.source, "selecting"), episodes), claim.share)
        for claim in claims
    ]

    def run(policies: Sequence[Policy], wanted: Any, meter: Meter) -> tuple[Meter, list[Returns]]:
        def one(meter: Meter, item: tuple[Any, Policy]) -> tuple[Meter, Returns]:
            (source, share), policy = item
            count = xp.where(wanted & (share > 0), episodes, 0)
            found = world.returns(
                policy, world.draw(source, key, 0, count, allowance, 0, before.ended)
            )
            return meter.charged(found.steps, found.faults & ~Fault.ACTION.value), found

        return each(one, meter, list(zip(sources, policies, strict=True)))

    meter, baselines = run([claim.baseline for claim in claims], episodes > 0, meter)
    for returns in baselines:
        meter = meter.charged(0, returns.faults)
    valid, reserved = baselines[0].valid, sum(f32(returns.reserved) for returns in baselines)

    has_rule = proposal.tuned is not None
    first_new = TUNED if has_rule else AS_PROPOSED

    def try_next(now: _Search) -> _Search:
        turn, best, partial = now.turn, now.found, now.turn >= PARTIAL
        alpha = f32(xp.where(partial, _smaller(world, now.alpha), now.alpha))
        likeliest = xp.where(partial, now.likeliest & (not world.requirements), turn == LIKELIEST)
        fresh = Candidate(proposal.mixed(alpha, likeliest), alpha, xp.array(True), xp.array(True))
        if proposal.tuned is not None:
            fresh = select(turn == TUNED, fresh._replace(policy=proposal.tuned), fresh)
        candidate = select(turn == HELD, held, fresh)
        meter, found = run([candidate.policy] * len(claims), now.going, now.meter)

        broken = xp.any(xp.stack([returns.faults != 0 for returns in found]))
        meter = meter.charged(0, i32(broken & ~candidate.unproved) * Fault.ACTION.value)
        pairs = zip(found, baselines, strict=True)
        gains = [Moments.of(new.value - old.value, new.valid & old.valid) for new, old in pairs]
        fails, meets = _judging(claims, gains)
        lead = Moments.of(found[0].value - now.values, valid & found[0].valid)
        no_worse, better = lead.mean >= -CLEARLY * lead.error, lead.mean > CLEARLY * lead.error
        if world.has_scenarios:  # A later policy may only know them better by heart.
            no_worse = lead.mean >= 0
        if has_rule:
            is_worth_it = better & (lead.mean > NOTABLY * abs(best.outlook.gains.mean))
            no_worse = xp.where(_is_rule(best.best) & ~_is_rule(candidate), is_worth_it, no_worse)
            no_worse |= _is_rule(candidate) & (-lead.mean < NOTABLY * abs(gains[0].mean))
            own = xp.where(xp.arange(2) == ~_is_rule(candidate), gains[0].mean, xp.nan)
            best = best._replace(rivals=f32(xp.fmax(best.rivals, own)))
        wins = xp.where(partial, meets & (best.fails | better), no_worse | ~best.best.exists)
        outlook, safety = _outlook(baselines[0], found[0], gains[0], sources[0][0]), f32(SAFELY)
        if world.requirements:
            # A tuned rule was held to its limits on far more episodes than these.
            credit = SAFELY * f32(has_rule & _is_rule(candidate))
            safety = _safety(world, baselines[0], found[0], outlook, meter)
            safety = f32(xp.minimum(safety + credit, SAFELY))
            is_ahead = xp.where(_is_rule(best.best) & has_rule, no_worse, lead.mean >= 0)
            wins = xp.where(safety == now.safety, is_ahead, safety > now.safety) | ~best.best.exists
        wins &= ~broken

        leader = best._replace(best=candidate, is_new=turn != HELD, outlook=outlook, fails=fails)
        best = select(wins, leader, best)._replace(
            rare_loss=xp.fmin(best.rare_loss, _rare_loss(gains[0])),
            broken=best.broken + i32(broken),
        )
        last_full = AS_PROPOSED if proposal.likeliest is None else LIKELIEST
        unclear = best.fails | (best.outlook.plus(-2) <= claims[0].threshold)
        halving = xp.where(partial, xp.where(wins, better & ~now.found.fails, fails), unclear)
        if world.requirements:
            halving = (~partial | (safety < SAFELY)) & (~wins | (safety < SAFELY))
        going = (turn < last_full) | (halving & (alpha > smallest_alpha))
        following = xp.where(turn == HELD, first_new, xp.where(turn < last_full, turn + 1, PARTIAL))
        going &= (proposal.sound | (following == TUNED)) & ~(broken & (turn >= AS_PROPOSED))
        return _Search(
            found=best,
            values=xp.where(wins, found[0].value, now.values),
            safety=f32(xp.where(wins, safety, now.safety)),
            turn=i32(following),
            alpha=alpha,
            likeliest=xp.where(wins, likeliest, now.likeliest),
            going=going & (meter.left >= reserved) & (meter.faults == 0),
            meter=meter,
        )

    seen, no = Moments.of(baselines[0].value, valid), xp.array(False)
    untried = held._replace(exists=held.exists & ~valid.any())
    nothing = Selection.of(untried, before)._replace(baseline=seen)
    turn = i32(xp.where(held.exists, HELD, first_new))
    going = valid.any() & (held.exists | proposal.sound | has_rule) & (meter.faults == 0)
    start = _Search(
        nothing, baselines[0].value, f32(-xp.inf), turn, f32(LARGEST_ALPHA), no, going, meter
    )
    end = loop(lambda now: now.going, try_next, start)
    return end.found, end.meter


def _smaller(world: World, alpha: Any) -> Any:
    return 1 - xp.maximum(2 * (1 - alpha), FIRST_RETREAT) if world.requirements else alpha / 2


def _outlook(baseline: Returns, own: Returns, gains: Moments, source: Source) -> Outlook:
    steps, ended = f32(baseline.steps + own.steps), f32(baseline.ended + own.ended)
    return Outlook(
        gains, f32(steps / (gains.samples * source.repeats)), ended / (2 * gains.samples)
    )


def _safety(world: World, baseline: Returns, own: Returns, outlook: Outlook, meter: Meter) -> Any:
    """Unless the baseline seems to break a requirement, a candidate must also gain."""
    sizes = meter.limit.rounded(), outlook.cost / 2
    before, after = (
        Headroom.of(world, slack_of(world, baseline, x), *sizes) for x in (baseline, own)
    )
    is_broken = (before.slack.mean < 0).any()
    gain = xp.where(is_broken, xp.inf, outlook.gains.mean / xp.maximum(outlook.gains.error, 1e-30))
    return xp.minimum(after.safety, gain)


def _judging(claims: Sequence[Claim], gains: Sequence[Moments]) -> tuple[Any, Any]:
    """Whether a candidate clearly fails some claim, and whether it seems to meet them all."""
    fails, meets = xp.array(False), xp.array(True)
    for claim, gain in zip(claims, gains, strict=True):
        fails |= (claim.share > 0) & (gain.mean + CLEARLY * gain.error < claim.threshold)
        meets &= (claim.share == 0) | (gain.mean > claim.threshold)
    return fails, meets


def _is_rule(candidate: Candidate) -> Any:
    return candidate.policy.size == 0  # type: ignore[attr-defined]


def _rare_loss(gains: Moments) -> Any:
    return xp.where(gains.mean * gains.samples - gains.least > 0, gains.least, xp.inf)
