"""The driver's side: keep the workers busy, commit what they return, and replace those that are lost."""

import pickle
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Protocol

from advfrontier.errors import ModelError, describe, refusing
from advfrontier.report.progress import Display
from advfrontier.workers.pickling import pickled
from advfrontier.workers.tasks import Briefing, Chain, Task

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


class Crew:
    """Workers are hired when there is work for them, and are kept from one `run` to the next."""

    def __init__(self, agency: Agency) -> None:
        self.agency = agency
        self.hands: dict[int, _Hand] = {}
        self.answers: SimpleQueue[tuple[_Hand, Future[bytes]]] = SimpleQueue()

    def run(self, briefing: Briefing, chains: Iterable[Chain], display: Display, deadline: float) -> None:
        """After an error nothing more is begun, what is under way is committed, and the error is raised."""
        try:
            failure = _Shift(self, briefing, deque(chains), display, deadline).work()
        except BaseException:
            self.dismiss()
            raise
        if failure is not None:
            raise failure

    def dismiss(self) -> None:
        while self.hands:
            self.hands.popitem()[1].worker.stop()
        self.answers = SimpleQueue()


@dataclass
class _Shift:
    crew: Crew
    briefing: Briefing
    unopened: deque[Chain]
    display: Display
    deadline: float
    waiting: deque[_Errand] = field(default_factory=deque)
    under_way: int = 0
    false_starts: int = 0
    failure: BaseException | None = None

    def work(self) -> BaseException | None:
        places = self.crew.agency.places(self.briefing.needs_gpu)
        while True:
            if self.failure is None:
                self._open_chains(places)
                self._hire(min(places, len(self.waiting) + self.under_way))
                self._hand_out()
            if not self.under_way and (self.failure is not None or not self.waiting):
                return self.failure
            self._receive(*self.crew.answers.get())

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
        hands = self.crew.hands
        if wanted and not hands and not self.false_starts:
            self.display.say(f"Starting {wanted} worker{'s' * (wanted > 1)}.")
        for place in range(wanted):
            if place not in hands:
                hands[place] = _Hand(place, self.crew.agency.hire(place, self.briefing.needs_gpu))

    def _hand_out(self) -> None:
        name = self.briefing.parcel_name
        for hand in self.crew.hands.values():
            if hand.is_busy or not self.waiting:
                continue
            if hand.briefing is self.briefing:
                hand.errand, self.under_way = self._next_errand(), self.under_way + 1
                self._send(hand, "perform", hand.errand.task.work, self.deadline - time.monotonic())
            else:
                hand.briefing, files = self.briefing, {} if name in hand.parcels else self.briefing.parcel()
                self._send(hand, "brief", name, files, self.briefing.opener())

    def _send(self, hand: _Hand, method: str, *arguments: object) -> None:
        with refusing("The work cannot be sent to a worker", "Run it without --workers and --ray."):
            message = pickled((method, arguments), with_own_code=method == "brief")
        answers, hand.is_busy = self.crew.answers, True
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
            with self.display.part(errand.task.label, errand.task.size):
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
        self.crew.hands.pop(hand.place).worker.stop()
        if errand is None:
            self.false_starts += 1
            doing, is_hopeless = "starting", self.false_starts >= MOST_LOSSES * (len(self.crew.hands) + 1)
        else:
            errand.losses += 1
            self.waiting.appendleft(errand)
            doing, is_hopeless = f"on {errand.task.label}", errand.losses >= MOST_LOSSES
        self.display.say(f"A worker was lost while {doing} ({describe(loss)}).")
        if is_hopeless:
            self.failure = self.failure or ModelError(
                f"Every worker died while {doing}. The model may crash, or memory be too small for so many."
            )
