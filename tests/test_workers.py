"""Worker processes give what this one would, and never outlive it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import cpi_jax
from cpi_jax._src.world.host import runner, workers
from tests import environments

pytestmark = pytest.mark.slow

STUCK = """
import os, sys, time
import cpi_jax
from cpi_jax._src.world.host import runner, workers
from tests.environments import Walk

runner.WORTH_WORKERS, runner.cores = 0, lambda: 2
workers.cores, main, flag = runner.cores, os.getpid(), sys.argv[1]

class Stuck(Walk):
    def reset(self, *, seed=None, options=None):
        if os.getpid() != main and seed > 1000:
            open(flag, "w").close()
            time.sleep(900)
        return super().reset(seed=seed)

cpi_jax.evaluate(cpi_jax.from_gymnasium(Stuck, horizon=5), "uniform")
"""


class Priced(environments.Walk):
    price = 1.0

    def step(self, action):
        position, reward, *rest = super().step(action)
        return position, self.price * reward, *rest


def hire(patch):
    """Gives the list of the calls that workers then get."""
    calls, call = [], workers.Workers.call
    patch.setattr(runner, "WORTH_WORKERS", 0)
    for module in (runner, workers):
        patch.setattr(module, "cores", lambda: 2)
    patch.setattr(workers.Workers, "call", lambda *x: calls.append(x[1]) or call(*x))
    return calls


def test_workers_have_the_settings_that_a_script_made_and_its_rule(monkeypatch):
    monkeypatch.setattr(Priced, "price", 3.0)
    seen = [0]

    def rule(position):
        seen[0] += 1
        return int(seen[0] > 2)

    problem = cpi_jax.from_gymnasium(Priced, horizon=12)
    alone = cpi_jax.evaluate(problem, rule, baseline="uniform")
    calls = hire(monkeypatch)
    assert cpi_jax.evaluate(problem, rule, baseline="uniform").to_dict() == alone.to_dict()
    assert len(calls) > 4


def test_a_worker_that_plays_otherwise_is_not_used(monkeypatch):
    main = os.getpid()

    class Elsewhere(Priced):
        price = property(lambda self: 0.0 if os.getpid() == main else 1.0)

    calls = hire(monkeypatch)
    assert (
        cpi_jax.evaluate(cpi_jax.from_gymnasium(Elsewhere, horizon=12), "uniform").start_return == 0
    )
    assert calls == ["play"]


@pytest.mark.optimised
def test_workers_share_a_learners_copies(monkeypatch):
    calls = hire(monkeypatch)
    problem = cpi_jax.from_gymnasium(Priced, horizon=12, reward_range=(-0.05, 1))
    assert cpi_jax.solve(problem, budget=4e4).certificate.gain_at_least > 0.3
    assert calls.count("walk_together") > 50


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "killed"])
def test_no_worker_is_left_when_one_hangs(sent, tmp_path):
    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    command = [sys.executable, "-c", STUCK, flag := tmp_path / "hung"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=hear_ctrl_c) as run:
        while not flag.exists():
            assert run.poll() is None
            time.sleep(0.2)
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(sent)
        run.wait(60)
    _, alive = psutil.wait_procs(children, 15)
    assert children
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
