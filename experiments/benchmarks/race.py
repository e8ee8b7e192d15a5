"""Times contenders in turn, each in a process of its own, so that noise slows all alike.

A contender is a function that sets up its work, and returns a function that does it once and
gives (amount of work, answer), and then the seconds if it keeps its own clock. An answer that is a
function is called after the clock has stopped.
This file is also the program that those processes run. It uses only the standard library, since
a peer may live in another environment.
"""

import contextlib
import dataclasses
import importlib
import json
import os
import re
import resource
import select
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = float(os.getenv("PATIENCE", "300"))  # Seconds for a set-up and first call.


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    function: str
    arguments: tuple = ()
    python: str = sys.executable
    cores: int = len(os.sched_getaffinity(0))


@dataclasses.dataclass
class Record:
    first_seconds: float
    answer: float
    seconds: list = dataclasses.field(default_factory=list)
    rates: list = dataclasses.field(default_factory=list)
    megabytes: float = 0.0

    @property
    def compile_seconds(self):
        return max(self.first_seconds - statistics.median(self.seconds), 0)


def race(contenders, rounds):
    """Each contender's record, or None if it did not finish in time."""
    with contextlib.ExitStack() as stack:
        running, records = {}, dict.fromkeys(each.name for each in contenders)
        for each in contenders:
            process = stack.enter_context(_started(each))
            if reply := _ask(process):
                running[each.name] = process
                records[each.name] = Record(reply["seconds"], reply["answer"])
            else:
                process.kill()
        for _ in range(rounds):
            for name, process in running.items():
                reply, record = _ask(process), records[name]
                record.seconds.append(reply["seconds"])
                record.rates.append(reply["work"] / reply["seconds"])
                record.megabytes, record.answer = reply["megabytes"], reply["answer"]
        return records


def report(title, records, tolerance=None):
    """Print rows for one race. Ratios are the first contender's speed over each other's."""
    (_, ours), *_ = records.items()
    for name, record in records.items():
        if record is None:
            print(f"| {title} | {name} | no answer in {PATIENCE:.0f} s | | | | | |", flush=True)
            continue
        if tolerance is not None and not abs(record.answer - ours.answer) <= tolerance:
            raise SystemExit(f"{title}: {name} answers {record.answer}, not {ours.answer}.")
        ratios = sorted(a / b for a, b in zip(ours.rates, record.rates, strict=True))
        ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(
            f"| {title} | {name} | {statistics.median(record.rates):.3g} "
            f"| {'' if record is ours else ratio} | {statistics.median(record.seconds):.2f} "
            f"| {record.compile_seconds:.1f} | {record.megabytes:.0f} | {record.answer:.5g} |",
            flush=True,
        )
        title = ""


@contextlib.contextmanager
def _started(contender):
    command = [
        contender.python,
        "-m",
        __name__,
        contender.function,
        json.dumps(contender.arguments),
    ]
    settings = {
        "JAX_NUM_CPU_DEVICES": str(contender.cores),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    patience = "--xla_cpu_collective_call_terminate_timeout_seconds=1000000000"
    if contender.cores > 1:  # Without it, cpi_jax uses one device.
        settings["XLA_FLAGS"] = f"{patience} {os.getenv('XLA_FLAGS', '')}"
    settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Contenders share a GPU.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | settings, text=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _ask(process):
    print(file=process.stdin, flush=True)
    if not select.select([process.stdout], [], [], PATIENCE)[0]:
        return None
    return json.loads(process.stdout.readline() or sys.exit(f"{process.args[3]} failed."))


def _serve(function, arguments):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Peers print.
    module, name = function.split(".")
    run = getattr(importlib.import_module(f"experiments.benchmarks.{module}"), name)(*arguments)
    for _ in sys.stdin:
        began = time.perf_counter()
        work, answer, *own = run()
        answer = answer if callable(answer) else float(answer)
        reply = {"seconds": own[0] if own else time.perf_counter() - began, "work": float(work)}
        reply |= {"answer": float(answer()) if callable(answer) else answer, "megabytes": _peak()}
        print(json.dumps(reply), file=replies, flush=True)


def _peak():
    # For this process, getrusage would also count what its parent held when it forked.
    own = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
