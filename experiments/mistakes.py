"""Ways to void a certificate, each with the test that catches it: make mistakes

Each mistake is put into a copy of the source, where its test must then fail.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
COMPILED = Path(".pytest_cache", "compiled")  # Shared with the tests, which have filled it.


class Mistake(NamedTuple):
    file: str
    right: str
    wrong: str
    test: str


MISTAKES = {
    "Testing on samples that the chooser saw": Mistake(
        "methods/loop.py",
        "meter._replace(key=key).settle(lent)",
        "meter._replace(key=chooser_key).settle(lent)",
        "certificate.py::test_no_two_samplers_of_a_run_share_a_key",
    ),
    "Looking repeatedly at a fixed-sample bound": Mistake(
        "stats/bounded.py",
        "_boundary(self.sums.penalties, delta)) /",
        "jnp.sqrt(2 * self.sums.variation * jnp.log(1 / delta))) /",
        "confidence.py::test_bounds_hold_at_all_times_at_once",
    ),
    "Not charging δ for every candidate": Mistake(
        "gate/round.py",
        "state.bounds + i32(~closing & (aim.steps > 0))",
        "state.bounds",
        "certificate.py::test_every_bound_of_a_run_takes_a_share_of_delta_of_its_own",
    ),
    "Leaving out a return's cut tail": Mistake(
        "engine/episodes.py",
        "tail = weight if problem.criterion.end is None else 0",
        "tail = 0",
        "estimators.py::test_a_cut_tail_is_bracketed_even_if_its_range_excludes_zero",
    ),
    "Leaving the cut in d out of the bound on OPT": Mistake(
        "methods/optimality.py",
        "highs[0] + bias",
        "highs[0]",
        "certificate.py::test_the_bound_on_opt_allows_for_what_lies_beyond_a_cut[walk]",
    ),
    "Leaving the cut in Q out of it": Mistake(
        "engine/samples.py",
        "[episodes.lower, episodes.upper], axis=1",
        "[episodes.lower, episodes.lower], axis=1",
        "certificate.py::test_the_bound_on_opt_allows_for_what_lies_beyond_a_cut[rollout]",
    ),
    "Continuing from a policy with the keys that selected it": Mistake(
        "interfaces/algorithm.py",
        "fingerprint(policy))",
        "0)",
        "cpi.py::test_continuing_from_another_policy_uses_other_samples",
    ),
    "Allowing each update its own margin under D": Mistake(
        "gate/round.py",
        "world.source(start=True), state.first,",
        "world.source(start=True), state.policy,",
        "cpi.py::test_a_start_margin_holds_against_the_first_policy",
    ),
    "Keeping the first episodes to finish": Mistake(
        "engine/lanes.py",
        "jnp.where(taken < count, chunk // 2, 0)",
        "jnp.where(taken < count, chunk // 2, count // 10)",
        "certificate.py::test_long_episodes_count_as_much_as_short_ones",
    ),
    "Keeping the states that the budget could finish": Mistake(
        "engine/samples.py",
        "states.valid & (done == total)",
        "states.valid & (jnp.cumsum(wanted) * repeats <= done)",
        "certificate.py::test_states_whose_rollouts_the_budget_cuts_short_are_all_discarded",
    ),
    "Taking several states from one trajectory": Mistake(
        "engine/episodes.py",
        "Noise.of(key, index)",
        "Noise.of(key, index // 2)",
        "certificate.py::test_each_state_comes_from_a_trajectory_of_its_own",
    ),
    "Sharing the draw of a mixture's member among lanes": Mistake(
        "policies/mixture.py",
        "noise.word(slot)",
        "jnp.full_like(noise.action, noise.word(slot)[0])",
        "certificate.py::test_a_mixture_draws_its_member_anew_in_every_lane_and_step",
    ),
    "Drawing a mixture's member once an episode": Mistake(
        "policies/mixture.py",
        "noise.word(slot)",
        "noise.after(-noise.time).word(slot)",
        "certificate.py::test_a_mixture_draws_its_member_anew_in_every_lane_and_step",
    ),
    "Dropping walks that end in a terminal state": Mistake(
        "engine/samples.py",
        "states.valid & (done == total)",
        "wanted & (done == total)",
        "estimators.py::test_policy_advantage_counts_ended_episodes_as_zero",
    ),
    "Not checking the return range": Mistake(
        "engine/episodes.py",
        "* Fault.RETURN.value",
        "* 0",
        "simulators.py::test_a_false_return_range_and_a_forbidden_action_are_caught_while_sampling",
    ),
    "Replacing an outcome's reward by the mean": Mistake(
        "world/table.py",
        "gather(f32(self.reward), outcome)",
        "f32(jnp.nansum(self.probability * self.reward * (self.pair == self.pair[outcome])))",
        "certificate.py::test_a_reward_is_that_of_its_outcome_and_not_the_mean",
    ),
    "Shifting rewards, but not the terminal state's": Mistake(
        "engine/episodes.py",
        "lanes.weight * reward",
        "lanes.weight * (reward + terminated * discount * problem.return_limits()[0])",
        "certificate.py::test_ending_an_episode_earns_nothing_more_whatever_the_sign_of_rewards",
    ),
    "Letting float32 sums stall": Mistake(
        "stats/bounded.py",
        "(new - old) - step",
        "0 * step",
        "confidence.py::test_sums_do_not_stall_in_float32",
    ),
    "Trusting a long float32 sum of repeats": Mistake(
        "engine/samples.py",
        "f32(repeats - 1) * 2.0**-24",
        "0",
        "certificate.py::test_the_mean_of_many_repeats_stays_inside_its_bracket",
    ),
    "Certifying a step for which 1 − α is 1": Mistake(
        "methods/optimality.py",
        " - ROUNDING * width / (1 - discount)",
        "",
        "certificate.py::test_a_step_too_small_for_float32_is_not_certified",
    ),
    "Counting steps in one int32": Mistake(
        "base/count.py",
        "Count(self.high + other.high + (low >> 30), low & (WORD - 1))",
        "Count(self.high + other.high, low)",
        "certificate.py::test_the_meter_counts_past_int32",
    ),
    "Not counting what compressing a full mixture loses": Mistake(
        "gate/round.py",
        "select(over_first, state.first, state.policy)",
        "select(over_first, state.first, world.making_room(state.policy, state.meter.key))",
        "certificate.py::test_what_compressing_a_full_mixture_loses_counts_against_the_update",
    ),
    "Reusing a program after its code has changed": Mistake(
        "base/freeze.py",
        "self.digest = digest.digest()",
        "self.digest = bytes(32)",
        "freezing.py::test_code_whose_globals_have_changed_is_compiled_again",
    ),
    "Freezing one draw of randomness that is not from the key": Mistake(
        "base/freeze.py",
        "if moved or seeded or first.digest != second.digest:",
        "if False:",
        "freezing.py::test_every_function_of_a_problem_is_checked",
    ),
    "Trusting two traces that agree": Mistake(
        "base/freeze.py",
        "if moved or seeded or first.digest",
        "if first.digest",
        "freezing.py::test_a_draw_is_caught_even_if_every_trace_agrees",
    ),
    "Skipping a sample that is too long to pay for": Mistake(
        "gate/tally.py",
        "(valid.sum() == asked)",
        "valid.any()",
        "certify.py::test_a_horizon_that_cannot_be_paid_for_ends_the_test",
    ),
    "Averaging rewards over a geometric horizon": Mistake(
        "engine/returns.py",
        "(noise.action, noise.world)",
        "(noise.action,)",
        "certify.py::test_both_horizons_give_the_exact_gain_within_the_range",
    ),
    "Accepting a candidate after it has broken": Mistake(
        "engine/episodes.py",
        "jnp.where(bad, jnp.nan,",
        "jnp.where(bad, 1.0,",
        "gate.py::test_a_proposal_that_breaks_only_beyond_the_restarts_is_rejected_in_its_test",
    ),
    "Counting the warm-up in an average": Mistake(
        "engine/episodes.py",
        "lanes.time >= problem.warm_up",
        "lanes.time >= 0",
        "criteria.py::test_sampled_returns_are_those_of_the_criterion[window-None]",
    ),
    "Reporting an estimate as the bound": Mistake(
        "gate/round.py",
        "gain=gain.lower[-1] + xp",
        "gain=gain.value[-1] + xp",
        "audit.py::test_no_claim_is_false_for_learners_that_collapse_break_or_gamble",
    ),
    "Giving each claim all of its test's δ": Mistake(
        "gate/testing.py",
        "claim.share * levels",
        "levels",
        "certificate.py::test_every_bound_of_a_run_takes_a_share_of_delta_of_its_own[learner]",
    ),
    "Letting a policy stand that has not met the guard": Mistake(
        "gate/round.py",
        "(proved.own.gain > 0) & safe &",
        "(proved.own.gain > 0) &",
        "claims.py::test_what_loses_from_the_start_is_returned_only_if_asked_for[greedy]",
    ),
    "Discounting rewards whose horizon is random": Mistake(
        "engine/episodes.py",
        "jnp.where(undiscounted, 1, f32(problem.discount))",
        "f32(problem.discount)",
        "certify.py::test_both_horizons_give_the_exact_gain_within_the_range",
    ),
    "Drawing the same episodes in every block": Mistake(
        "gate/tally.py",
        "key, tally.blocks, count",
        "key, 0, count",
        "certificate.py::test_each_block_of_a_test_is_new_and_both_policies_meet_it",
    ),
    "Testing from restarts what is claimed from starts": Mistake(
        "gate/round.py",
        "world.source(start=self.from_start)",
        "world.source(start=False)",
        "claims.py::test_what_loses_from_the_start_is_returned_only_if_asked_for[learner]",
    ),
    "Returning a policy that loses from the start": Mistake(
        "gate/round.py",
        "f32(0 if self.guarded else -np.inf)",
        "f32(-np.inf)",
        "claims.py::test_on_a_table_the_start_is_guarded_exactly_by_both_drivers",
    ),
    "Reporting a floor that a sample has crossed": Mistake(
        "stats/floored.py",
        "enough & (self.rungs.low <= self.least[..., None])",
        "enough",
        "floored.py::test_a_loss_met_anywhere_lowers_the_floor_and_the_bound",
    ),
    "Counting the pilot that set the floors": Mistake(
        "stats/floored.py",
        "self._ladder(least, most))",
        "self._ladder(least, most).add(lower, upper, valid))",
        "floored.py::test_the_pilot_counts_in_no_bound",
    ),
    "Passing a floored test early": Mistake(
        "gate/testing.py",
        "aim = aim._replace(decided=aim.steps)",
        "pass",
        "floored.py::test_certify_spends_its_budget_and_so_meets_a_rare_loss",
    ),
    "Not looking beyond the window of an average": Mistake(
        "gate/testing.py",
        "if world.longest_episode is not None:",
        "if False:",
        "average.py::test_solve_does_not_return_a_gain_that_does_not_last",
    ),
    "Paying for the report outside the budget": Mistake(
        "app/runs/report.py",
        "min(max(left, 0), REPORT_STEPS * budget)",
        "budget",
        "claims.py::test_every_step_is_counted_and_within_the_budget",
    ),
    "Erasing the updates of a policy that is withdrawn": Mistake(
        "app/runs/report.py",
        "for index in range(int(run.updates))",
        "for index in range(updates)",
        "claims.py::test_on_a_table_the_start_is_guarded_exactly_by_both_drivers",
    ),
    "Not replaying episodes during a test": Mistake(
        "world/host/runner.py",
        "if length and not stage.recipe.independent:",
        "if False:",
        "plain_loop.py::test_state_that_shows_only_during_a_test_is_caught_there",
    ),
    "Reading a table that a subclass steps otherwise": Mistake(
        "app/formats/gymnasium_envs.py",
        'module.startswith("gymnasium.envs.toy_text")',
        "True",
        "plain_loop.py::test_a_table_is_read_only_if_the_steps_only_read_it",
    ),
    "Carrying a rule's memory into the next episode": Mistake(
        "runtime/memory.py",
        "if not self._has_reset:",
        "if False:",
        "rules.py::test_a_rule_earns_what_it_does_in_a_plain_loop_and_is_left_as_it_was",
    ),
    "Using a worker that plays otherwise": Mistake(
        "world/host/runner.py",
        "return all(all_alike(stage.recipe.layout, ours, each) for each in theirs)",
        "return True",
        "workers.py::test_a_worker_that_plays_otherwise_is_not_used",
    ),
    "Accepting a candidate that misses a requirement": Mistake(
        "gate/testing.py",
        "holds &= is_sound & measured.are_met",
        "pass",
        "requirements.py::test_a_gain_is_not_enough_if_a_requirement_is_not_shown",
    ),
    "Counting every episode on a scenario as a sample": Mistake(
        "gate/testing.py",
        "world.by_scenario(claim.source, PLANNED * aim.steps / (2 * world.episode_steps))",
        "claim.source",
        "scenarios.py::test_each_held_out_scenario_counts_once",
    ),
    "Learning on the scenarios that are held out": Mistake(
        "world/mdp.py",
        "self._cases or self._split.learning",
        "self._cases or self._split.testing",
        "scenarios.py::test_learning_selecting_and_testing_each_have_their_own",
    ),
}


def outcome(mistake):
    """How the test ends in a copy of the project that has the mistake."""
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("cpi_jax", "experiments", "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        shutil.copy(ROOT / "pyproject.toml", copy)
        Path(copy, ".pytest_cache").mkdir()
        Path(copy, COMPILED).symlink_to(ROOT / COMPILED)
        path = Path(copy, "cpi_jax/_src", mistake.file)
        if (places := path.read_text().count(mistake.right)) != 1:
            return f"NOT PLANTED: it has {places} places"
        path.write_text(path.read_text().replace(mistake.right, mistake.wrong))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", f"tests/test_{mistake.test}"]
        done = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    # A test that merely crashes has not seen the mistake.
    if done.returncode != 1 or re.search("(Name|Attribute|Syntax|Type)Error", done.stdout):
        return f"NOT CAUGHT (exit status {done.returncode})"
    return (
        "caught: " + next(line for line in done.stdout.splitlines() if line.startswith("E "))[4:90]
    )


if __name__ == "__main__":
    (ROOT / COMPILED).mkdir(parents=True, exist_ok=True)
    names = [name for name in MISTAKES if all(word in name for word in sys.argv[1:])]
    missed = not names
    with ThreadPoolExecutor(2) as pool:
        for name, found in zip(names, pool.map(outcome, map(MISTAKES.get, names)), strict=True):
            print(f"{name}: {found}", flush=True)
            missed |= not found.startswith("caught")
    sys.exit(missed)
