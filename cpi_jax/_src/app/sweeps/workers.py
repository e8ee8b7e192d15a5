"""Keeps an executor supplied with batches: a thread for each device here, or a Dask cluster.

Workers send their results back, so they need no shared folder.
"""

import collections
import contextlib
import functools
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax

from cpi_jax._src.app.runs.identity import Digest, same_digest
from cpi_jax._src.app.sweeps.batches import host, run_batch
from cpi_jax._src.app.sweeps.outcomes import Outcome, of_failure
from cpi_jax._src.app.sweeps.plan import Group, Shape
from cpi_jax._src.app.sweeps.sources import Sources
from cpi_jax._src.app.sweeps.spec import RunSpec
from cpi_jax._src.base.errors import InputError, import_extra
from cpi_jax._src.base.kernels import devices
from cpi_jax._src.base.version import RELEASE

BATCH_SECONDS = 3.0  # About what a crash loses, unless a single run takes longer.
BATCHES_PER_WORKER, CONNECT_SECONDS, POLL_SECONDS = 2, 10, 2
NO_WORKERS = (
    "The cluster has no workers, so the sweep is waiting for some to join. Every finished run is "
    "saved: you may also stop it now, and the same call resumes."
)


class Workers(NamedTuple):
    """`sources(runs)` gives a function that a worker calls for its `Sources`.

    `deaths` are the errors which say that a batch killed its workers. `device` is the
    caller's `jax.default_device`, which other threads do not inherit.
    """

    name: str
    executor: futures.Executor
    headcount: Callable[[], int]
    sources: Callable[[list[RunSpec]], Callable[[], Sources]]
    deaths: tuple[type[Exception], ...] = ()
    device: Any = None


@contextlib.contextmanager
def local_devices(sources: Sources) -> Iterator[Workers]:
    count = len(devices())
    name = f"{count} × {devices()[0].device_kind}"
    pool = futures.ThreadPoolExecutor(count)
    try:
        yield Workers(
            name, pool, lambda: count, lambda _: lambda: sources, (), jax.default_device.value
        )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a long run.


@contextlib.contextmanager
def cluster_at(cluster: Any, sources: Sources, digests: dict[str, Digest]) -> Iterator[Workers]:
    """For an address, a Dask cluster object or a client. A client that is passed in stays open."""
    distributed = import_extra("distributed", "dask")
    parcel = import_extra("cloudpickle", "dask").dumps(sources)

    def checked_sources(runs: list[RunSpec]) -> Callable[[], Sources]:
        expected = {run.task: digests[str(run.task)] for run in runs}
        return functools.partial(_checked_sources, parcel, expected, RELEASE)

    if not cluster:  # Dask would start a cluster of its own, or take one from its settings.
        raise InputError("The cluster's address is empty.")
    with contextlib.ExitStack() as stack:
        client = cluster
        if not isinstance(cluster, distributed.Client):
            try:
                client = distributed.Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError, TypeError) as error:
                raise InputError(f"Cannot reach a Dask scheduler at {cluster}: {error}") from None
            stack.callback(client.close)
        executor, deaths = client.get_executor(pure=False), (distributed.KilledWorker,)
        stack.callback(executor.shutdown, wait=False)
        yield Workers(
            "a Dask cluster",
            executor,
            lambda: sum(client.nthreads().values()),
            checked_sources,
            deaths,
        )


def run_on(workers: Workers, groups: Sequence[Group]) -> Iterator[Outcome]:
    waiting = [collections.deque(group.runs) for group in groups]
    # The runs that a worker's device holds at once, and how many times a task fills those places.
    places = [shape.places() if shape else 1 for _, shape in groups]
    repeats = [1] * len(groups)
    out: dict[futures.Future[Any], tuple[int, list[RunSpec]]] = {}

    def submit(index: int, runs: list[RunSpec]) -> None:
        task = runs, groups[index].shape, workers.sources(runs), jax.enable_x64.value
        out[workers.executor.submit(functools.partial(_work, *task, workers.device))] = index, runs

    deserted = False
    while out or any(waiting):
        headcount = workers.headcount()
        if not (headcount or deserted):
            warnings.warn(NO_WORKERS, stacklevel=1)
        deserted, wanted = not headcount, BATCHES_PER_WORKER * max(headcount, 1)
        for index, queue in enumerate(waiting):
            while queue and len(out) < wanted:
                # Tasks shrink with the queue, so that all workers finish together.
                fills = min(repeats[index], len(queue) // (wanted * places[index]))
                size = places[index] * max(fills, 1)
                submit(index, [queue.popleft() for _ in range(min(size, len(queue)))])
        # Waiting ends now and then, to notice workers that have joined.
        done = futures.wait(out, POLL_SECONDS, futures.FIRST_COMPLETED).done
        # Failures come last, so that none can cost a finished run.
        for future in sorted(done, key=lambda each: each.cancelled() or bool(each.exception())):
            index, runs = out.pop(future)
            try:
                outcomes, places[index], repeats[index] = future.result()
            except workers.deaths as error:
                outcomes = [of_failure(runs[0], error, retry=True)] * (len(runs) == 1)
                for run in runs[len(outcomes) :]:  # Find the run that kills its workers.
                    submit(index, [run])
            except futures.CancelledError as error:
                raise ConnectionError(f"The Dask scheduler was lost: {error}") from None
            yield from outcomes


def _work(
    runs: list[RunSpec], shape: Shape | None, sources: Callable[[], Sources], x64: bool, device: Any
) -> tuple[list[Outcome], int, int]:
    """On a worker: the outcomes, its places, and how many times to fill them in the next task."""
    with jax.enable_x64(x64), jax.default_device(device or jax.default_device.value):
        began, places = time.monotonic(), shape.places() if shape else 1
        outcomes = run_batch(runs, shape, sources())
        speed = BATCH_SECONDS / max(time.monotonic() - began, BATCH_SECONDS / 8)
    return outcomes, places, int(speed * len(runs) / places)


def _checked_sources(parcel: bytes, digests: dict[Any, Digest], release: str) -> Sources:
    if release != RELEASE:
        raise InputError(f"A worker has cpi-jax {RELEASE}, and this machine {release}.")
    with host:
        for _ in range(2):  # What an earlier sweep left in this process may be out of date.
            sources = _unpacked(parcel)
            wrong = [t for t, d in digests.items() if not same_digest(sources.digest(t), d)]
            if not wrong:
                return sources
            _unpacked.cache_clear()
    raise InputError(f"A worker's files give another model or first policy ({wrong[0]}).")


@functools.lru_cache(1)
def _unpacked(parcel: bytes) -> Sources:
    """Once for each worker, so that it builds and compiles each problem once."""
    return pickle.loads(parcel)
