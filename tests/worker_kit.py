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

from advfrontier.allocator import has_ended
from advfrontier.engine.executor import Worker
from advfrontier.runs.run import open_run


class FakeBackend:
    """Stands for `LocalBackend`. Every message is still pickled, but no process has to import torch."""

    def __init__(self):
        self.messages, self.loses = [], lambda method, count: False

    def __call__(self, count, threads):
        self.count, self.threads = count, torch.get_num_threads()
        return self

    def capacity(self, needs_gpu):
        return self.count

    def start(self, index, needs_gpu):
        return FakeHandle(self, index)

    def sent(self, method):
        return [(index, arguments) for index, name, arguments in self.messages if name == method]


class FakeHandle:
    def __init__(self, fake_backend, index):
        self.fake_backend, self.index, self.worker = fake_backend, index, Worker()

    def send(self, message):
        method, arguments = pickle.loads(message)
        self.fake_backend.messages.append((self.index, method, arguments))
        answer = Future()
        if self.fake_backend.loses(method, len(self.fake_backend.sent(method))):
            answer.set_exception(ChildProcessError("unplugged"))
        else:
            answer.set_result(self.worker.answer(message))
        return answer

    def stop(self):
        self.worker.clear()


class Crashing(nn.Module):
    """Kills the first worker that gets far into a search."""

    def __init__(self, model, marker, forks=False):
        super().__init__()
        self.forks = forks
        self.model, self.marker, self.driver, self.calls = model, str(marker), os.getpid(), 0

    def forward(self, batch):
        float(batch.detach().sum())  # a number from the input, or the search would run a graph in its index
        if os.getpid() != self.driver:
            self.calls += 1
            print("A model may print.")
            if self.calls > 150 and not Path(self.marker).exists():
                Path(self.marker).touch()
                # A helper keeps the dead worker's pipes open, until the test removes the marker.
                if self.forks and not os.fork():
                    while Path(self.marker).exists() and not has_ended(self.driver):
                        time.sleep(0.1)
                os.kill(os.getpid(), signal.SIGKILL)
        return self.model(batch)


class MemoryLimited(nn.Module):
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
