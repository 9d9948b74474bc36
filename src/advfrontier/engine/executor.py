"""The executor: running tasks in this process, in local workers or on Ray."""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch
from urllib.parse import urlsplit

import cloudpickle
import torch

from advfrontier import progress
from advfrontier.allocator import keep_freed_memory, sweep_less
from advfrontier.config.quantities import whole_number
from advfrontier.errors import (
    InputError,
    ModelError,
    OutOfMemoryError,
    TimeUpError,
    describe,
    needed,
    ran_out_of_memory,
    refusing,
)
from advfrontier.models.loaders.torch_files import USER_FILE_PREFIX
from advfrontier.progress import Deadline


def pickled(value: object, with_own_code: bool = False) -> bytes:
    """Functions and classes of the user's own modules go by name, or `with_own_code` whole, if they can.

    A file that was named cannot be imported by name, so its code always goes whole.
    """
    own = _own_modules() if with_own_code else []
    named = [module for module in own if module.__name__.startswith(USER_FILE_PREFIX)]
    if own != named:
        with suppress(Exception):
            return _with_whole(own, value)
    return _with_whole(named, value)


def named_folders() -> list[str]:
    """Those of the files that were named, whose code may import its neighbours at any time."""
    named = (module for name, module in list(sys.modules.items()) if name.startswith(USER_FILE_PREFIX))
    return sorted({str(Path(module.__file__ or "").resolve().parent) for module in named})


def _with_whole(modules: list[ModuleType], value: object) -> bytes:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in modules if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(value))
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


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


OnCharge = Callable[[int], None]
Files = Mapping[str, bytes]
"""By relative path."""


class Task(NamedTuple):
    label: str
    size: int
    """Its share of the progress."""
    work: Callable[[Any, OnCharge], Any]
    """Gets what the briefing opened. It must write nothing, since it may run elsewhere, or twice."""


Chain = Generator[Task, Any, None]
"""Yields tasks that follow one another, and is sent each one's result to commit. It stays in the driver."""


class Briefing(Protocol):
    """What a worker needs before it can take tasks."""

    @property
    def subject(self) -> Any: ...

    @property
    def parcel_name(self) -> str:
        """A worker that holds a parcel of this name is not sent it again."""

    @property
    def needs_gpu(self) -> bool: ...

    def parcel(self) -> Files: ...

    def opener(self) -> Callable[[Path], AbstractContextManager[Any]]:
        """The worker calls that with the folder of the parcel's files."""


class Executor:
    """Runs tasks in this process."""

    def run(self, briefing: Briefing, chains: Iterable[Chain], deadline: Deadline) -> None:
        def on_charge(queries: int) -> None:
            progress.advance(queries)
            deadline.check()

        for chain in chains:
            with suppress(StopIteration):
                task = next(chain)
                while True:
                    try:
                        with progress.part(task.label, task.size):
                            result = task.work(briefing.subject, on_charge)
                    except (Exception, TimeUpError) as error:
                        with suppress(StopIteration):
                            chain.throw(error)
                        raise
                    task = chain.send(result)

    def matching_threads(self) -> AbstractContextManager[None]:
        return nullcontext()


IN_PROCESS = Executor()


MOST_LOSSES = 3
"""For one task. Beyond that, the task is what kills them."""


class Worker(Protocol):
    def send(self, message: bytes) -> Future[bytes]:
        """To its `Desk`. The future fails if the worker is lost."""

    def stop(self) -> None: ...


class Agency(Protocol):
    @property
    def threads(self) -> int:
        """For each worker."""

    def places(self, needs_gpu: bool) -> int: ...

    def hire(self, place: int, needs_gpu: bool) -> Worker: ...


@dataclass(eq=False)
class _Errand:
    chain: Chain
    task: Task
    turn: int
    """How many tasks of the chain came before."""
    losses: int = 0


@dataclass
class _Hand:
    place: int
    worker: Worker
    parcels: set[str] = field(default_factory=set)
    briefing: Briefing | None = None
    errand: _Errand | None = None
    """None while it is idle, or being briefed."""
    is_busy: bool = False


class Crew(Executor):
    """Workers are hired when there is work for them, and are kept from one `run` to the next."""

    def __init__(self, agency: Agency) -> None:
        self.agency = agency
        self.hands: dict[int, _Hand] = {}
        self.answers: SimpleQueue[tuple[_Hand, Future[bytes]]] = SimpleQueue()

    def run(self, briefing: Briefing, chains: Iterable[Chain], deadline: Deadline) -> None:
        """After an error nothing more is begun, what is under way is committed, and the error is raised."""
        try:
            failure = _Shift(self, briefing, deque(chains), deadline).work()
        except BaseException:
            self.dismiss()
            raise
        if failure is not None:
            raise failure

    @contextmanager
    def matching_threads(self) -> Iterator[None]:
        """Another number of threads rounds differently, so the driver's own passes take the workers' number."""
        before = torch.get_num_threads()
        torch.set_num_threads(self.agency.threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def dismiss(self) -> None:
        while self.hands:
            self.hands.popitem()[1].worker.stop()
        self.answers = SimpleQueue()


@dataclass
class _Shift:
    executor: Crew
    briefing: Briefing
    unopened: deque[Chain]
    deadline: Deadline
    waiting: deque[_Errand] = field(default_factory=deque)
    under_way: int = 0
    false_starts: int = 0
    failure: BaseException | None = None

    def work(self) -> BaseException | None:
        places = self.executor.agency.places(self.briefing.needs_gpu)
        while True:
            if self.failure is None:
                self._open_chains(places)
                self._hire(min(places, len(self.waiting) + self.under_way))
                self._hand_out()
            if not self.under_way and (self.failure is not None or not self.waiting):
                return self.failure
            self._receive(*self.executor.answers.get())

    def _open_chains(self, places: int) -> None:
        """So few that memory does not grow with the data. The last ones are opened early, and together."""
        while self.unopened and (len(self.waiting) < places or len(self.unopened) <= places):
            self._go_on(self.unopened.popleft(), None, 0)

    def _go_on(self, chain: Chain, result: object, turn: int) -> None:
        with suppress(StopIteration):
            self.waiting.append(_Errand(chain, chain.send(result), turn))

    def _next_errand(self) -> _Errand:
        """At the end the chains that lag go first, or the last would keep one worker busy alone."""
        errand = self.waiting[0] if self.unopened else min(self.waiting, key=lambda errand: errand.turn)
        self.waiting.remove(errand)
        return errand

    def _hire(self, wanted: int) -> None:
        hands = self.executor.hands
        if wanted and not hands and not self.false_starts:
            progress.say(f"Starting {wanted} worker{'s' * (wanted > 1)}.")
        for place in range(wanted):
            if place not in hands:
                hands[place] = _Hand(place, self.executor.agency.hire(place, self.briefing.needs_gpu))

    def _hand_out(self) -> None:
        name = self.briefing.parcel_name
        for hand in self.executor.hands.values():
            if hand.is_busy or not self.waiting:
                continue
            if hand.briefing is self.briefing:
                hand.errand, self.under_way = self._next_errand(), self.under_way + 1
                self._send(hand, "perform", hand.errand.task.work, self.deadline.seconds_left)
            else:
                hand.briefing, files = self.briefing, {} if name in hand.parcels else self.briefing.parcel()
                self._send(hand, "brief", name, files, self.briefing.opener())

    def _send(self, hand: _Hand, method: str, *arguments: object) -> None:
        with refusing("The work cannot be sent to a worker", "Run it without --workers and --ray."):
            message = pickled((method, arguments), with_own_code=method == "brief")
        answers, hand.is_busy = self.executor.answers, True
        hand.worker.send(message).add_done_callback(lambda answer: answers.put((hand, answer)))

    def _receive(self, hand: _Hand, answer: Future[bytes]) -> None:
        errand, hand.errand, hand.is_busy = hand.errand, None, False
        self.under_way -= errand is not None
        if (loss := answer.exception()) is not None:
            self._replace(hand, errand, loss)
            return
        result, error = pickle.loads(answer.result())
        if errand is None:
            self._note_briefing(hand, error)
        elif error is not None:
            self.failure = self.failure or error
            with suppress(type(error), StopIteration):
                errand.chain.throw(error)
        else:
            with progress.part(errand.task.label, errand.task.size):
                self._go_on(errand.chain, result, errand.turn + 1)

    def _note_briefing(self, hand: _Hand, error: Any) -> None:
        """It may be an earlier shift's."""
        assert hand.briefing is not None
        if error is None:
            hand.parcels.add(hand.briefing.parcel_name)
            self.false_starts = 0
            return
        if hand.briefing is self.briefing:
            self.failure = self.failure or error
        hand.briefing = None

    def _replace(self, hand: _Hand, errand: _Errand | None, loss: BaseException) -> None:
        self.executor.hands.pop(hand.place).worker.stop()
        if errand is None:
            self.false_starts += 1
            doing, is_hopeless = "starting", self.false_starts >= MOST_LOSSES * (len(self.executor.hands) + 1)
        else:
            errand.losses += 1
            self.waiting.appendleft(errand)
            doing, is_hopeless = f"on {errand.task.label}", errand.losses >= MOST_LOSSES
        progress.say(f"A worker was lost while {doing} ({describe(loss)}).")
        if is_hopeless:
            self.failure = self.failure or ModelError(
                f"Every worker died while {doing}. The model may crash, or memory be too small for so many."
            )


class Desk:
    def __init__(self) -> None:
        keep_freed_memory()
        sweep_less()
        self._scratch = TemporaryDirectory(prefix="advfrontier-worker-", ignore_cleanup_errors=True)
        self._opened = ExitStack()
        self._subject: object = None

    def answer(self, message: bytes) -> bytes:
        """A message is a method's name and its arguments. The answer is its value, and its error."""
        try:
            method, arguments = pickle.loads(message)
            return pickle.dumps((getattr(self, method)(*arguments), None))
        except (Exception, SystemExit, TimeUpError) as error:
            return pickle.dumps((None, _portable(error)))

    def brief(
        self, parcel_name: str, files: Files, opener: Callable[[Path], AbstractContextManager[Any]]
    ) -> None:
        self._opened.close()
        self._subject, folder = None, Path(self._scratch.name, parcel_name)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        self._subject = self._opened.enter_context(opener(folder))

    def perform(self, work: Callable[[Any, OnCharge], Any], seconds: float) -> Any:
        deadline = Deadline.after(seconds)
        return work(self._subject, lambda queries: deadline.check())

    def clear(self) -> None:
        self._scratch.cleanup()


def _portable(error: BaseException) -> BaseException:
    """Pickling drops an error's cause, and may fail on a stranger's class."""
    if ran_out_of_memory(error):
        return OutOfMemoryError(f"A worker ran out of memory ({describe(error)}).")
    if type(error).__module__.startswith("advfrontier."):
        return error
    return ModelError(f"A worker raised {describe(error)}.")


_SECONDS_TO_LEAVE = 2
_STDERR = 2


@dataclass(frozen=True)
class LocalAgency:
    count: int
    threads: int

    def places(self, needs_gpu: bool) -> int:
        return self.count

    def hire(self, place: int, needs_gpu: bool) -> "LocalWorker":
        folders = [*sys.path, *named_folders()]
        settings = {
            "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in folders),
            "OMP_NUM_THREADS": str(self.threads),
        }
        if needs_gpu:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
            settings["CUDA_VISIBLE_DEVICES"] = gpus[place % len(gpus)]
        return LocalWorker(settings)


class LocalWorker:
    """Unlike multiprocessing, this does not run the user's script again, nor copy the driver's threads."""

    def __init__(self, settings: dict[str, str]) -> None:
        self._line, its_end = Pipe()
        with its_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "advfrontier.engine.child", str(its_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                pass_fds=[its_end.fileno()],
                env=os.environ | settings,
                start_new_session=True,  # Ctrl-C is for the driver to handle
            )
        self._courier = ThreadPoolExecutor(1)

    def send(self, message: bytes) -> Future[bytes]:
        return self._courier.submit(self._exchange, message)

    def _exchange(self, message: bytes) -> bytes:
        try:
            self._line.send_bytes(message)
            return self._line.recv_bytes()
        except (OSError, EOFError) as error:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_LEAVE)
            raise ChildProcessError(f"it ended with status {self._process.returncode}") from error

    def stop(self) -> None:
        """Shutting the line down also wakes the courier. The group holds whatever the model started."""
        with suppress(OSError), socket.socket(fileno=os.dup(self._line.fileno())) as line:
            line.shutdown(socket.SHUT_RDWR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_LEAVE)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._courier.shutdown()
        self._line.close()


_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name, this keeps every port on 127.0.0.1 on Linux too."""
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
_SECONDS_TO_CONNECT = 5


@dataclass(frozen=True)
class RayAgency:
    ray: Any
    count: int | None
    threads: int

    def places(self, needs_gpu: bool) -> int:
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        fitting = sum(
            int(min(node.get("CPU", 0) // self.threads, node.get("GPU", 0) if needs_gpu else float("inf")))
            for node in nodes
        )
        if not (self.count or fitting):
            raise InputError(
                f"No node of the Ray cluster has {self.threads} CPUs{' and a GPU' * needs_gpu}. Add one, "
                "lower OMP_NUM_THREADS, or give --workers to wait for an autoscaler."
            )
        return self.count or fitting

    def hire(self, place: int, needs_gpu: bool) -> "RayWorker":
        resources = {"num_cpus": self.threads, "num_gpus": int(needs_gpu), "scheduling_strategy": "SPREAD"}
        return RayWorker(self.ray, self.ray.remote(**resources)(Desk).remote())


@dataclass(frozen=True)
class RayWorker:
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
    with patch.dict(os.environ, _ON_LOOPBACK | _NO_REPORTS):
        ray = _imported()
        with ExitStack() as stack:
            with refusing(f"Ray {ray.__version__} cannot be kept on loopback", "Give --workers instead."):
                stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
                # That server asks for cloud metadata even with the dashboard and usage reporting off.
                stack.enter_context(patch("ray._private.node.Node.start_api_server"))
            yield ray


@contextmanager
def on_ray(address: str, count: int | None, threads: int) -> Iterator[RayAgency]:
    """If the program has connected to Ray itself, "auto" uses that connection and leaves it open."""
    with ExitStack() as stack:
        if address == "local":
            ray = stack.enter_context(kept_private())
            settings = {"include_dashboard": False, "num_cpus": count and count * threads}
        else:
            stack.enter_context(patch.dict(os.environ, _NO_REPORTS))
            ray, settings = _imported(), {}
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            with refusing(f"Ray cannot be reached at {address}", "Give local, auto or the head's HOST:PORT."):
                if address not in ("local", "auto"):
                    _knock(address)
                on_termination = signal.getsignal(signal.SIGTERM)
                ray.init(address, logging_level=logging.ERROR, **settings)
            with suppress(ValueError, TypeError):  # Ray's handler raises SystemExit, as if the model had
                signal.signal(signal.SIGTERM, on_termination)
        elif address != "auto":
            raise InputError('This program is connected to Ray already. Give ray="auto" to use that.')
        yield RayAgency(ray, count, threads)


def _imported() -> Any:
    return needed("ray", "--ray", "'advfrontier[ray]'")


def _knock(address: str) -> None:
    """Ray itself would try a dead address for minutes."""
    place = urlsplit(address if "://" in address else f"//{address}")
    if not (place.hostname and place.port):
        raise ValueError("it has no host and port")
    socket.create_connection((place.hostname, place.port), _SECONDS_TO_CONNECT).close()


MOST_WORKERS = 1024


@contextmanager
def make_executor(workers: int | None, ray: str | None) -> Iterator[Executor]:
    if workers is not None and (workers := whole_number(workers, "number of workers", 1)) > MOST_WORKERS:
        raise InputError(f"{workers:,} workers are over the limit of {MOST_WORKERS:,}. Give fewer.")
    if ray is None and workers in (None, 1):
        yield IN_PROCESS
        return
    threads = _threads_for_each(workers if ray in (None, "local") else None)
    with ExitStack() as stack:
        agency: Agency
        if ray is None and os.name != "posix":
            raise InputError("Local workers need Linux or macOS. Add --ray local, or use --shard.")
        if ray is None:
            agency = LocalAgency(workers or 1, threads)
        else:
            pass

            agency = stack.enter_context(on_ray(str(ray), workers, threads))
        stack.callback((executor := Crew(agency)).dismiss)
        yield executor


def _threads_for_each(sharing_this_machine: int | None) -> int:
    if (stated := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(stated):
        return int(stated)
    return max(torch.get_num_threads() // sharing_this_machine, 1) if sharing_this_machine else 1
