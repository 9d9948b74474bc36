"""The executor: running chains of tasks in this process, in local workers or on Ray.

The driver alone reads the data and writes results. A `WorkerPool` schedules the tasks and redoes those of a
lost worker. A `Backend` only starts workers and carries bytes to them.
"""

import logging
import os
import pickle
import re
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch
from urllib.parse import urlsplit

import cloudpickle
import torch

from advfrontier import progress
from advfrontier.allocator import (
    POLL_SECONDS,
    become_worker,
    end_group,
    has_ended,
    keep_freed_memory,
    sweep_less,
)
from advfrontier.config.quantities import whole_number
from advfrontier.errors import InputError, ModelError, TimeUpError, describe, needed, portable, refusing
from advfrontier.models.loaders.torch_files import USER_FILE_PREFIX
from advfrontier.progress import Deadline
from advfrontier.watchdog import enforced

MOST_WORKERS = 1024
MOST_LOSSES = 3
"""Once so many workers have died on one task, the task is taken to be what kills them."""

_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name, this keeps every port on 127.0.0.1 on Linux too."""
_SECONDS_TO_CONNECT = 5
_SCRATCH = "advfrontier-worker-"

OnCharge = Callable[[int], None]
"""Is told of the queries that a task spends, and raises once the deadline has passed."""
Files = Mapping[str, bytes]
"""Their contents, by relative path."""
Opener = Callable[[Path], AbstractContextManager[Any]]


class Task(NamedTuple):
    label: str
    size: int
    """Its share of the progress."""
    work: Callable[[Any, OnCharge], Any]
    """Is given the job. It must write nothing, since it may run elsewhere, or twice."""


Chain = Generator[Task, Any, None]
"""Yields tasks that follow one another, and is sent each one's result to commit. It stays in the driver."""


class WorkerInitialiser(Protocol):
    """The job that tasks work on, and how a worker builds its own copy."""

    @property
    def job(self) -> Any: ...

    @property
    def needs_gpu(self) -> bool: ...

    @property
    def model_key(self) -> str:
        """A worker that has the serialised model of this key is not sent it again."""

    def serialised_model(self) -> Files: ...

    def opener(self) -> Opener:
        """A worker calls the opener with the folder of the serialised model, and gets the job."""


class Executor:
    """Runs tasks in this process."""

    def run(self, initialiser: WorkerInitialiser, chains: Iterable[Chain], deadline: Deadline) -> None:
        """A task's error is thrown into its chain and raised. What is under way is committed first."""

        def on_charge(queries: int) -> None:
            progress.advance(queries)
            deadline.check()

        for chain in chains:
            with suppress(StopIteration):
                task = next(chain)
                while True:
                    try:
                        with progress.part(task.label, task.size):
                            result = task.work(initialiser.job, on_charge)
                    except (Exception, TimeUpError) as error:
                        with suppress(StopIteration):
                            chain.throw(error)
                        raise
                    task = chain.send(result)

    def capacity(self, needs_gpu: bool) -> int:
        """The tasks that run at once."""
        return 1

    def matching_threads(self) -> AbstractContextManager[None]:
        """Inside, the driver has as many threads as a task has, since another number rounds differently."""
        return nullcontext()


IN_PROCESS = Executor()


@contextmanager
def make_executor(workers: int | None, ray: str | None) -> Iterator[Executor]:
    """The executor that `--workers` and `--ray` ask for. Its workers end with the context."""
    if workers is not None and (workers := whole_number(workers, "number of workers", 1)) > MOST_WORKERS:
        raise InputError(f"{workers:,} workers are over the limit of {MOST_WORKERS:,}. Give fewer.")
    if ray is None and workers in (None, 1):
        yield IN_PROCESS
        return
    threads = max(torch.get_num_threads() // workers, 1) if workers and ray in (None, "local") else 1
    if (stated := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        threads = int(stated) or threads
    with nullcontext() if ray is None else _connected(str(ray), workers, threads) as cluster:
        backend = RayBackend(cluster, workers, threads) if cluster else LocalBackend(workers or 1, threads)
        with closing(WorkerPool(backend)) as pool:
            yield pool


class WorkerHandle(Protocol):
    def send(self, message: bytes) -> Future[bytes]:
        """Call `Worker.answer` in the worker. The future fails if the worker is lost."""

    def stop(self) -> None: ...


class Backend(Protocol):
    @property
    def threads(self) -> int:
        """For each worker."""

    def capacity(self, needs_gpu: bool) -> int: ...

    def start(self, index: int, needs_gpu: bool) -> WorkerHandle: ...


@dataclass(eq=False)
class _Pending:
    chain: Chain
    task: Task
    position: int
    """How many tasks of the chain came before."""
    losses: int = 0


@dataclass(eq=False)
class _Slot:
    """What the driver knows of one worker."""

    index: int
    worker: WorkerHandle
    model_keys: set[str] = field(default_factory=set)
    initialiser: WorkerInitialiser | None = None
    pending: _Pending | None = None
    """None while the worker is idle, or being initialised."""


class WorkerPool(Executor):
    """Runs tasks in workers, which start when there is work for them and stay from one `run` to the next."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.slots: dict[int, _Slot] = {}
        self.awaited: dict[Future[bytes], _Slot] = {}

    def run(self, initialiser: WorkerInitialiser, chains: Iterable[Chain], deadline: Deadline) -> None:
        try:
            failure = _Scheduler(self, initialiser, deque(chains), deadline).run()
        except BaseException:
            self.close()
            raise
        if failure is not None:
            raise failure

    def capacity(self, needs_gpu: bool) -> int:
        return self.backend.capacity(needs_gpu)

    @contextmanager
    def matching_threads(self) -> Iterator[None]:
        with ExitStack() as stack:
            if (before := torch.get_num_threads()) != self.backend.threads:
                stack.callback(torch.set_num_threads, before)
                torch.set_num_threads(self.backend.threads)
            yield

    def close(self) -> None:
        self.awaited.clear()
        while self.slots:
            self.slots.popitem()[1].worker.stop()


@dataclass
class _Scheduler:
    """One run of a pool. After a failure it begins nothing more, and waits for the tasks under way."""

    pool: WorkerPool
    initialiser: WorkerInitialiser
    unopened: deque[Chain]
    deadline: Deadline
    waiting: deque[_Pending] = field(default_factory=deque)
    failed_starts: int = 0
    failure: BaseException | None = None

    def run(self) -> BaseException | None:
        capacity, awaited = self.pool.backend.capacity(self.initialiser.needs_gpu), self.pool.awaited
        while True:
            if self.failure is None:
                self._open_chains(capacity)
                self._start_workers(min(capacity, len(self.waiting) + self._under_way()))
                self._hand_out()
            if not self._under_way() and (self.failure is not None or not self.waiting):
                return self.failure
            # On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
            if done := wait(awaited, POLL_SECONDS, FIRST_COMPLETED).done:
                oldest = next(answer for answer in awaited if answer in done)
                self._receive(awaited.pop(oldest), oldest)

    def _under_way(self) -> int:
        return sum(slot.pending is not None for slot in self.pool.slots.values())

    def _open_chains(self, capacity: int) -> None:
        """So few that memory does not grow with the data. The last ones are opened early, and together."""
        while self.unopened and (len(self.waiting) < capacity or len(self.unopened) <= capacity):
            self._advance(self.unopened.popleft(), None, 0)

    def _advance(self, chain: Chain, result: object, position: int) -> None:
        with suppress(StopIteration):
            self.waiting.append(_Pending(chain, chain.send(result), position))

    def _take_next(self) -> _Pending:
        """At the end the chains that lag go first, or the last would keep one worker busy alone."""
        pending = self.waiting[0] if self.unopened else min(self.waiting, key=lambda one: one.position)
        self.waiting.remove(pending)
        return pending

    def _start_workers(self, wanted: int) -> None:
        slots = self.pool.slots
        if wanted and not slots and not self.failed_starts:
            progress.say("Starting 1 worker." if wanted == 1 else f"Starting {wanted} workers.")
        for index in range(wanted):
            if index not in slots:
                slots[index] = _Slot(index, self.pool.backend.start(index, self.initialiser.needs_gpu))

    def _hand_out(self) -> None:
        for slot in self.pool.slots.values():
            if slot in self.pool.awaited.values() or not self.waiting:
                continue
            if slot.initialiser is self.initialiser:
                slot.pending = self._take_next()
                self._send(slot, "perform", slot.pending.task.work, self.deadline.seconds_left)
            else:
                slot.initialiser, key = self.initialiser, self.initialiser.model_key
                files = {} if key in slot.model_keys else self.initialiser.serialised_model()
                self._send(slot, "initialise", key, files, self.initialiser.opener())

    def _send(self, slot: _Slot, method: str, *arguments: object) -> None:
        with refusing("The work cannot be sent to a worker", "Run it without --workers and --ray."):
            message = pickled((method, arguments), with_own_code=method == "initialise")
        self.pool.awaited[slot.worker.send(message)] = slot

    def _receive(self, slot: _Slot, answer: Future[bytes]) -> None:
        pending, slot.pending = slot.pending, None
        if (loss := answer.exception()) is not None:
            self._lose(slot, pending, loss)
            return
        result, error = pickle.loads(answer.result())
        if pending is None:
            self._note_initialised(slot, error)
        elif error is not None:
            self.failure = self.failure or error
            with suppress(type(error), StopIteration):
                pending.chain.throw(error)
        else:
            with progress.part(pending.task.label, pending.task.size):
                self._advance(pending.chain, result, pending.position + 1)

    def _note_initialised(self, slot: _Slot, error: BaseException | None) -> None:
        assert slot.initialiser is not None
        if error is None:
            slot.model_keys.add(slot.initialiser.model_key)
            self.failed_starts = 0
            return
        if slot.initialiser is self.initialiser:  # or it is the late answer to a run that has ended
            self.failure = self.failure or error
        slot.initialiser = None

    def _lose(self, slot: _Slot, pending: _Pending | None, loss: BaseException) -> None:
        self.pool.slots.pop(slot.index).worker.stop()
        if pending is None:
            self.failed_starts += 1
            doing, is_hopeless = "starting", self.failed_starts >= MOST_LOSSES * (len(self.pool.slots) + 1)
        else:
            pending.losses += 1
            self.waiting.appendleft(pending)
            doing, is_hopeless = f"on {pending.task.label}", pending.losses >= MOST_LOSSES
        progress.say(f"A worker was lost while {doing} ({describe(loss)}).")
        if is_hopeless:
            self.failure = self.failure or ModelError(
                f"Every worker died while {doing}. The model may crash, or memory be too small for so many."
            )


class Worker:
    """Lives in a worker's process, on either backend. It keeps one job open, and the models sent so far."""

    def __init__(self, scratch: Path | None = None) -> None:
        keep_freed_memory()
        sweep_less()
        self._models = TemporaryDirectory(prefix=_SCRATCH, dir=scratch, ignore_cleanup_errors=True)
        self._opened = ExitStack()
        self._job: object = None

    def answer(self, message: bytes) -> bytes:
        """A message is a method's name and its arguments. The answer is its value, and its error."""
        try:
            method, arguments = pickle.loads(message)
            return pickle.dumps((getattr(self, method)(*arguments), None))
        except (Exception, SystemExit, TimeUpError) as error:
            return pickle.dumps((None, portable(error)))

    def initialise(self, model_key: str, files: Files, opener: Opener) -> None:
        self._opened.close()
        self._job, folder = None, Path(self._models.name, model_key)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        self._job = self._opened.enter_context(opener(folder))

    def perform(self, work: Callable[[Any, OnCharge], Any], seconds: float) -> Any:
        deadline = Deadline.after(seconds)
        with enforced(deadline, share=0.5):  # so that it answers before the driver gives up
            return work(self._job, lambda queries: deadline.check())

    def clear(self) -> None:
        self._models.cleanup()


@dataclass(frozen=True)
class LocalBackend:
    count: int
    threads: int

    def capacity(self, needs_gpu: bool) -> int:
        return self.count

    def start(self, index: int, needs_gpu: bool) -> WorkerHandle:
        environment = {
            "OMP_NUM_THREADS": str(self.threads),
            "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # or loky would restart a worker whose model takes 300 MB
            "PYTHONSAFEPATH": "1",
            "PYTHONUNBUFFERED": "1",
        }
        if needs_gpu:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
            environment["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        with refusing("A worker cannot be started", "Give fewer --workers, or leave them out."):
            return _LocalHandle(environment)


class _LocalHandle:
    """A loky pool of one process, so that each worker has its own GPU and its death stops no other.

    Unlike multiprocessing, loky does not run the user's script again. Messages go through a file, because a
    pool waits for ever on a worker that dies in the middle of a long message on its pipe.
    """

    def __init__(self, environment: dict[str, str]) -> None:
        from loky import ProcessPoolExecutor

        self._scratch = TemporaryDirectory(prefix=_SCRATCH, ignore_cleanup_errors=True)
        arguments = (os.getpid(), self._scratch.name, _import_path())
        self._process = ProcessPoolExecutor(1, initializer=become_worker, initargs=arguments, env=environment)
        self._pid = self._process.submit(os.getpid)
        self._thread = ThreadPoolExecutor(1)

    def send(self, message: bytes) -> Future[bytes]:
        return self._thread.submit(self._exchange, message)

    def _exchange(self, message: bytes) -> bytes:
        file = Path(self._scratch.name, "message")
        try:
            file.write_bytes(message)
            answer = self._process.submit(_answer_in_place, file)
            # loky misses a worker's death while a process that the model forked lives on.
            while not wait([answer], POLL_SECONDS).done:
                if has_ended(self._pid.result()) and not wait([answer], 4 * POLL_SECONDS).done:
                    raise BrokenExecutor
            answer.result()
            return file.read_bytes()
        except BrokenExecutor as error:
            status = re.search(r"\{(.+)\}", str(error))
            raise ChildProcessError(f"it ended with {status[1]}" if status else "it ended") from error
        except OSError as error:
            cause = f"A worker cannot use {file.parent} ({describe(error)})"
            refusal = InputError(f"{cause}. Make room there, or set TMPDIR, and run it again.")
            return pickle.dumps((None, refusal))

    def stop(self) -> None:
        self._process.shutdown(kill_workers=True)
        if self._pid.done() and not self._pid.cancelled() and self._pid.exception() is None:
            end_group(self._pid.result())
        self._thread.shutdown()
        self._scratch.cleanup()


_worker_in = cache(Worker)


def _answer_in_place(file: Path) -> None:
    file.write_bytes(_worker_in(file.parent).answer(file.read_bytes()))


@dataclass(frozen=True)
class RayBackend:
    ray: Any
    count: int | None
    threads: int

    def capacity(self, needs_gpu: bool) -> int:
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        room = [int(node.get("CPU", 0) // self.threads) for node in nodes]
        fitting = sum(map(min, room, [int(node.get("GPU", 0)) for node in nodes]) if needs_gpu else room)
        if not (self.count or fitting):
            needs = f"{self.threads} CPUs and a GPU" if needs_gpu else f"{self.threads} CPUs"
            raise InputError(
                f"No node of the Ray cluster has {needs}. Add one, lower OMP_NUM_THREADS, or give --workers "
                "to wait for an autoscaler."
            )
        return self.count or fitting

    def start(self, index: int, needs_gpu: bool) -> WorkerHandle:
        resources = {"num_cpus": self.threads, "num_gpus": int(needs_gpu), "scheduling_strategy": "SPREAD"}
        return _RayHandle(self.ray, self.ray.remote(**resources)(Worker).remote())


@dataclass(frozen=True)
class _RayHandle:
    ray: Any
    actor: Any

    def send(self, message: bytes) -> Future[bytes]:
        answer: Future[bytes] = self.actor.answer.remote(message).future()
        return answer

    def stop(self) -> None:
        self.ray.wait([self.actor.clear.remote()], timeout=0.1)
        self.ray.kill(self.actor)


@contextmanager
def kept_private() -> Iterator[Any]:
    """Gives Ray, such that the nodes that it starts talk to nothing beyond this machine."""
    with patch.dict(os.environ, _ON_LOOPBACK), ExitStack() as stack:
        ray = _import_ray()
        with refusing(f"Ray {ray.__version__} cannot be kept on loopback", "Give --workers instead."):
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # That server asks for cloud metadata even with the dashboard and usage reporting off.
            stack.enter_context(patch("ray._private.node.Node.start_api_server"))
        yield ray


@contextmanager
def _connected(address: str, count: int | None, threads: int) -> Iterator[Any]:
    """Gives Ray. If the program is connected already, "auto" uses that connection and leaves it open."""
    with ExitStack() as stack:
        if address == "local":
            ray = stack.enter_context(kept_private())
            settings = {"include_dashboard": False, "num_cpus": count and count * threads}
        else:
            ray, settings = _import_ray(), {}
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            with refusing(f"Ray cannot be reached at {address}", "Give local, auto or the head's HOST:PORT."):
                if address not in ("local", "auto"):
                    _check_reachable(address)
                on_termination = signal.getsignal(signal.SIGTERM)
                ray.init(address, logging_level=logging.ERROR, **settings)
            with suppress(ValueError, TypeError):  # Ray's handler raises SystemExit, as if the model had
                signal.signal(signal.SIGTERM, on_termination)
        elif address != "auto":
            raise InputError('This program is connected to Ray already. Give ray="auto" to use that.')
        yield ray


def _import_ray() -> Any:
    return needed("ray", "--ray", "'advfrontier[ray]'")


def _check_reachable(address: str) -> None:
    """Ray itself would try a dead address for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError("it has no host and port")
    socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_CONNECT).close()


def pickled(value: object, with_own_code: bool = False) -> bytes:
    """Functions and classes of the user's own modules go by name, or `with_own_code` by value, if they can.

    A file given as file.py:function cannot be imported by name, so then its code goes by value in any case.
    """
    own = _own_modules() if with_own_code else []
    named = [module for module in own if module.__name__.startswith(USER_FILE_PREFIX)]
    if own != named:
        with suppress(Exception):
            return _pickled_by_value(own, value)
    return _pickled_by_value(named, value)


def _pickled_by_value(modules: list[ModuleType], value: object) -> bytes:
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for module in modules:
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(value))


def _own_modules() -> list[ModuleType]:
    """Those beside or below the script, a file that was named, or the working directory, if not installed."""
    files = {
        module: Path(file).absolute()
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and module.__name__ == name
        and isinstance(file := vars(module).get("__file__"), str)
        and file.endswith(".py")
        and "-packages" not in file
        and name.partition(".")[0] not in {"advfrontier", "torch", *sys.stdlib_module_names} - {"__main__"}
    }
    starts = [one for one in files if one.__name__.startswith((USER_FILE_PREFIX, "__main__"))]
    homes = {Path.cwd(), *(files[module].parent for module in starts)}
    return [module for module, file in files.items() if any(map(file.is_relative_to, homes))]


def _import_path() -> list[str]:
    """The driver's, and the folders of the files that were named, which may import their neighbours late."""
    named = (module for name, module in list(sys.modules.items()) if name.startswith(USER_FILE_PREFIX))
    folders = sorted({str(Path(module.__file__ or "").resolve().parent) for module in named})
    return [str(Path(folder).absolute()) for folder in (*sys.path, *folders)]
