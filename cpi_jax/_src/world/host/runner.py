"""Runs an environment for the engine: in this process, and in workers where they agree with it."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.machine import cores
from cpi_jax._src.runtime.plan import Plan
from cpi_jax._src.world.host.copies import Steps, Walk, in_batches
from cpi_jax._src.world.host.examination import WITNESSED_STEPS, Findings, examine
from cpi_jax._src.world.host.player import Episode, Job
from cpi_jax._src.world.host.replay import all_alike, replay
from cpi_jax._src.world.host.stage import Stage
from cpi_jax._src.world.host.workers import Workers

WORTH_WORKERS = 3.0  # Seconds of steps.
EARLY, MOST_RECORDED = 16, 4096  # One of so many first episodes is recorded, for so many steps.
REPLAYED_SHARE = 16  # One step in so many is played again.
CHANGED = (
    "The environment object has changed since it was given to from_gymnasium, or state survives "
    "its `reset`. If you changed it, call from_gymnasium again."
)


class Runner:
    """Its environments are made when they are first needed, and last until `close`.

    Args:
        without_limit: makes the environment with no time limit, if that is ours to choose.
    """

    _lock = threading.RLock()  # The global random generators are shared.

    def __init__(self, findings: Findings, without_limit: Callable[[], Any] | None = None) -> None:
        self.findings, self._without_limit = findings, without_limit
        self._open = contextlib.ExitStack()
        self._stage: Stage | None = None
        self._workers: dict[tuple[int, ...], Workers | None] = {}
        self._seconds = 0.0
        weakref.finalize(self, self._open.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.findings, self._without_limit)

    @functools.cached_property
    def unlimited(self) -> "Runner":
        if self._without_limit is None:
            return self
        return Runner(examine(self.findings.recipe._replace(make=self._without_limit)))

    def play(
        self, plan: Plan, jobs: list[Job], allowance: int, length: int
    ) -> tuple[list[Episode], int]:
        """The first of `jobs`, whole and in order, and the steps that were taken.

        A policy that breaks gives only that episode. Beyond `allowance`, at most `replay_steps`
        go to playing one of them again, in this process, and one from when it was opened.
        """
        with self._lock:
            stage, turn = self._opened(), jobs[0].seed
            recorded = turn % min(-(-len(jobs) // 2), EARLY)
            jobs[recorded] = jobs[recorded]._replace(recorded=min(length, MOST_RECORDED))
            expected = sum(min(job.most, self.findings.longest or job.most) for job in jobs)
            self._seconds += expected * self.findings.step_seconds
            roomy = sum(job.most for job in jobs) <= allowance or 8 * expected <= allowance
            workers = self._enlisted(plan) if roomy and len(jobs) > 1 else None
            episodes = self._shared(stage, workers, plan, jobs, allowance)
            steps = sum(len(each.rewards) for each in episodes if each)
            if broken := [each for each in episodes if each and each.broken]:
                return broken[:1], steps
            whole = episodes[: [*(bool(x and x.is_whole) for x in episodes), False].index(False)]
            if length and not stage.recipe.independent:
                if recorded < len(whole) and all(rule.is_repeatable for rule in plan.rules):
                    most = min(length, max(steps // REPLAYED_SHARE, WITNESSED_STEPS))
                    steps += replay(stage.player, plan, whole[recorded], most)
                witness = stage.witnesses[turn // len(jobs) % len(stage.witnesses)]
                steps += replay(stage.player, stage.recipe.at_random(), witness, length)
            return whole, steps

    def show(self, plan: Plan, jobs: list[Job]) -> list[Episode]:
        """Episodes that no claim rests on."""
        with self._lock:
            return self._opened().play(plan, jobs)

    def walk(self, plan: Plan, walk: Walk, steps_ahead: float) -> Steps:
        """One environment serves where copies interfere, or a rule must see whole episodes."""
        with self._lock:
            stage = self._opened()
            if not (in_batches(plan) and stage.can_be_copied):
                return stage.walk_in_turn(plan, walk)
            if walk.afresh:
                self._seconds += steps_ahead * self.findings.step_seconds
            workers, lanes = self._enlisted(plan, may_join=walk.afresh), np.arange(walk.lanes)
            if not workers:
                return stage.walk_together(plan, walk, lanes)
            count = min(1 + len(workers), walk.lanes)
            own, *shares = (lanes[turn::count] for turn in range(count))
            ours = functools.partial(stage.walk_together, plan, walk, own)
            parts = workers.call("walk_together", plan, [(walk, x) for x in shares], ours)
            order = np.argsort(np.concatenate([own, *shares]))
            return Steps(*(np.concatenate(each, 1)[:, order] for each in zip(*parts, strict=True)))

    def close(self) -> None:
        with self._lock:
            self._stage, self._workers, self._seconds = None, {}, 0.0
            self._open.close()
            if vars(self).get("unlimited", self) is not self:
                self.unlimited.close()

    def _opened(self) -> Stage:
        if self._stage is None:
            recipe = self.findings.recipe
            stage = self._open.enter_context(contextlib.closing(Stage(recipe)))
            is_own = not (recipe.make or recipe.independent)
            if is_own and not all_alike(recipe.layout, self.findings.witnesses, stage.witnesses):
                raise InputError(CHANGED)
            self._stage = stage
        return self._stage

    def _enlisted(self, plan: Plan, may_join: bool = True) -> Workers | None:
        """Workers for this plan, once they are worth starting, if they play as we do."""
        key, stage = tuple(map(id, plan.rules)), self._opened()
        portable = all(member["kind"] != "jax" for member in plan.members)
        wanted = may_join and self._seconds >= WORTH_WORKERS and not stage.recipe.independent
        if portable and wanted and key not in self._workers and cores() > 1:
            self._workers[key] = None
            with contextlib.suppress(Exception):  # What cannot go to another process stays here.
                workers = Workers(stage.recipe, plan.rules)
                self._open.callback(workers.close)
                if _agree(stage, workers, stage.recipe.at_random() if not plan.rules else plan):
                    self._workers[key] = workers
        return (self._workers.get(key) or None) if portable else None

    def _shared(
        self, stage: Stage, workers: Workers | None, plan: Plan, jobs: Sequence[Job], allowance: int
    ) -> list[Any]:
        """An episode for each job, or None if it was not begun."""
        count = 1 + len(workers or ())
        shares = [jobs[turn::count] for turn in range(count)]
        needs = [sum(job.most for job in share) for share in shares]
        own, *others = (
            (share, allowance * need // sum(needs))
            for share, need in zip(shares, needs, strict=True)
        )
        ours = functools.partial(stage.play, plan, *own)
        episodes: list[Any] = [None] * len(jobs)
        for turn, found in enumerate(
            workers.call("play", plan, others, ours) if workers else [ours()]
        ):
            episodes[turn : turn + count * len(found) : count] = found
        return episodes


def replay_steps(steps: Any, length: Any, xp: Any = np) -> Any:
    """The most that `Runner.play` spends on replays, beside `steps` in episodes of `length`."""
    return xp.minimum(2 * length, steps // REPLAYED_SHARE + 2 * WITNESSED_STEPS)


def _agree(stage: Stage, workers: Workers, plan: Plan) -> bool:
    jobs = [each.job for each in stage.witnesses]
    ours, *theirs = workers.call(
        "play", plan, [(jobs,)] * len(workers), lambda: stage.play(plan, jobs)
    )
    return all(all_alike(stage.recipe.layout, ours, each) for each in theirs)
