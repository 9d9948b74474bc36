"""How soon, and in how much memory, an input past each limit is refused: python -m benchmarks.limits

Each reader runs in a forked process that may allocate 2 GB more than it started with. A refusal counts only
if it names the limit, since running out of memory also ends in one. Needs Linux, and a file system with
sparse files. Words after the command choose the cases whose names hold one of them.
"""

import multiprocessing
import re
import resource
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from advfrontier.errors import InputError, describe
from benchmarks.measuring import hardware, print_table
from benchmarks.past_limits import CASES, Case

CAP = 2 << 30
MOST_SECONDS = 10


class Outcome(NamedTuple):
    seconds: float
    megabytes: float
    fault: str


def status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def read_under_cap(case: Case, path: Path, answer: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + CAP,) * 2)
    resident, start = status("VmRSS"), time.perf_counter()
    try:
        case.read(path)
        fault = "it was read"
    except InputError as error:
        fault = "" if re.search(case.cause, str(error)) else f"another cause: {error!s:.200}"
    except Exception as error:
        fault = describe(error)
    answer.send(Outcome(time.perf_counter() - start, (status("VmHWM") - resident) / 2**20, fault))


def forked(seconds: float, work: Callable[..., object], *arguments: object) -> None:
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()


def measured(case: Case) -> Outcome:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with TemporaryDirectory() as folder, receiver, sender:
        (path := Path(folder, case.file)).parent.mkdir(parents=True, exist_ok=True)
        forked(120, case.write, path)
        forked(MOST_SECONDS, read_under_cap, case, path, sender)
        return receiver.recv() if receiver.poll() else Outcome(MOST_SECONDS, 0, "it died, or did not end")


def main() -> None:
    print(hardware())
    outcomes: dict[str, Outcome] = {}

    def row(name: str) -> list[str]:
        one = outcomes[name] = measured(CASES[name])
        return [name, f"{one.seconds:.2f}", f"{one.megabytes:.0f}", one.fault or "refused"]

    chosen = [name for name in CASES if any(word in name for word in sys.argv[1:] or [""])]
    print_table(["Input", "Seconds", "Peak MB", "Result"], map(row, chosen))
    refused = sum(not one.fault for one in outcomes.values())
    print(f"\n{refused} of {len(outcomes)} were refused by name.")
    sys.exit(refused < len(outcomes))


if __name__ == "__main__":
    main()
