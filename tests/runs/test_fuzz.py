"""A damaged file is read or refused, and a damaged result is never the more robust for it.

For a long run, set FUZZ_ROUNDS, and FUZZ_SEED for other damage.
"""

import contextlib
import os
import random
import signal
import traceback

import pytest
from fuzzed_readers import READERS
from mutations import ODD_VALUES, ODD_WORDS, damaged, forge

from advfrontier.config import quantities
from advfrontier.errors import InputError

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 30))
SEED = os.environ.get("FUZZ_SEED", "0")

pytestmark = pytest.mark.filterwarnings("ignore")


class Hang(BaseException):
    """It passes through the readers' own handlers."""


@contextlib.contextmanager
def never_hanging():
    def stop(*_):
        raise Hang

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def rewrite(file, content):
    file.unlink(missing_ok=True)  # some file systems flush a file that is overwritten
    if content is not None:
        file.write_bytes(content)


def fault_in(reader, folder, truth):
    try:
        with never_hanging():
            found = reader.read(folder)
    except InputError:
        return None
    except (Exception, Hang) as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = [frames[0], *(frame for frame in frames if "/advfrontier/" in frame.filename)][-1]
        return f"{type(error).__name__} in {place.filename.rpartition('/')[2]}:{place.lineno}", str(error)
    if reader.is_result and (raised := [name for name in found if found[name] > truth.get(name, 0)]):
        return "more robust", raised[0]
    return None


@pytest.mark.parametrize("name", READERS)
def test_damage_is_read_or_refused_and_never_adds_robustness(name, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    reader, faults = READERS[name], {}
    reader.fill(tmp_path)
    truth = reader.read(tmp_path)
    if reader.is_result:
        truth = {figure: value for figure, value in truth.items() if value > 0}
    files = {file: file.read_bytes() for file in sorted(tmp_path.glob(reader.files)) if file.is_file()}
    for turn in range(ROUNDS):
        rng = random.Random(f"{SEED} {name} {turn}")
        file = rng.choice(list(files))
        if reader.forged:
            forge(file, rng)
        else:
            rewrite(file, None if rng.random() < 0.01 else damaged(files[file], file.name, rng))
        if fault := fault_in(reader, tmp_path, truth):
            faults.setdefault(fault[0], f"{fault[0]}, in round {turn} on {file.name}: {fault[1]!a:.150}")
        rewrite(file, files[file])
    assert not faults, "\n".join(faults.values())


def test_any_quantity_is_a_finite_number_or_refused():
    parsers = [quantities.parse_budget, quantities.parse_radius, quantities.parse_duration]
    parsers += [lambda given: quantities.parse_numbers(given, "mean")[0]]
    words = [start + end for start in ODD_WORDS for end in ("", "k", "h", "/255", "/inf", ",1")]
    for parse in parsers:
        for given in ODD_VALUES + words:
            with contextlib.suppress(InputError):
                assert abs(parse(given)) < float("inf"), given
