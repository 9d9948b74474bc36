"""Workers that live in the test's own process, and models that misbehave on cue."""

import os
import pickle
import signal
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import torch
from torch import nn

from advfrontier.engine.executor import Desk
from advfrontier.runs.run import open_run


class Office:
    """Stands for `LocalAgency`. Every message is still pickled, but no process has to import torch."""

    def __init__(self):
        self.messages, self.loses = [], lambda method, count: False

    def __call__(self, count, threads):
        self.count, self.threads = count, torch.get_num_threads()
        return self

    def places(self, needs_gpu):
        return self.count

    def hire(self, place, needs_gpu):
        return Clerk(self, place)

    def sent(self, method):
        return [(place, arguments) for place, name, arguments in self.messages if name == method]


class Clerk:
    def __init__(self, office, place):
        self.office, self.place, self.desk = office, place, Desk()

    def send(self, message):
        method, arguments = pickle.loads(message)
        self.office.messages.append((self.place, method, arguments))
        answer = Future()
        if self.office.loses(method, len(self.office.sent(method))):
            answer.set_exception(ChildProcessError("unplugged"))
        else:
            answer.set_result(self.desk.answer(message))
        return answer

    def stop(self):
        self.desk.clear()


class Mortal(nn.Module):
    """Kills the first worker that gets far into a search."""

    def __init__(self, model, grave, forks=False):
        super().__init__()
        self.forks = forks
        self.model, self.grave, self.driver, self.calls = model, str(grave), os.getpid(), 0

    def forward(self, batch):
        float(batch.detach().sum())  # a number from the input, or the search would run a graph in its place
        if os.getpid() != self.driver:
            self.calls += 1
            print("A model may print.")
            if self.calls > 150 and not Path(self.grave).exists():
                Path(self.grave).touch()
                if self.forks and not os.fork():  # a helper that would keep the dead worker's line open
                    time.sleep(600)
                os.kill(os.getpid(), signal.SIGKILL)
        return self.model(batch)


class Cramped(nn.Module):
    """Has room for so many rows once the checks are over."""

    def __init__(self, model, rows, error):
        super().__init__()
        self.model, self.rows, self.error = model, rows, error

    def forward(self, batch):
        if len(batch) > self.rows:
            raise self.error
        return self.model(batch)


def table_of(folder):
    run = open_run(folder)
    columns = ("status", "distance", "queries", "solver", "predicted")
    return {
        norm: {name: run.column(norm, name) for name in columns}
        | {"point": np.concatenate(list(run.adversarial_shards(norm)))}
        for norm in run.norms
    }


def assert_same_table(one, other):
    np.testing.assert_equal(table_of(one), table_of(other))
