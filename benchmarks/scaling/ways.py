"""One evaluation, done in each of the ways that there are."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from advfrontier.engine.executor import kept_private
from benchmarks.measuring import print_table
from benchmarks.scaling.commands import evaluation, exported, run, start

SHORT = evaluation("cifar10-convsmall-pgd", 500, "--budget", 100)
LONG = evaluation("cifar10-cnna-pgd4", 1000)


@contextmanager
def _two_nodes() -> Iterator[Any]:
    with kept_private():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, include_dashboard=False)
            yield cluster
        finally:
            cluster.shutdown()


def _actors(cluster: Any) -> list[int]:
    """The processes of our own cluster that are at work on a unit."""
    raylets = [node.all_processes["raylet"][0].process.pid for node in cluster.list_all_nodes()]
    listing = ["pgrep", "-P", ",".join(map(str, raylets)), "-f", "ray::Worker.answer"]
    return list(map(int, subprocess.run(listing, capture_output=True).stdout.split()))


def _with_a_worker_killed(cluster: Any, out: Path) -> int:
    """Returns how many workers were at work then."""
    process = start(*SHORT, "--ray", cluster.address, "--out", out, stderr=subprocess.PIPE)
    while len(list(out.glob("shards/*.l*"))) < 4 or len(actors := _actors(cluster)) < 2:
        if process.poll() is not None:
            raise RuntimeError("the run ended before a worker could be killed")
        time.sleep(0.05)
    os.kill(actors[0], signal.SIGKILL)
    if b"A worker was lost" not in process.communicate()[1] or process.returncode:
        raise RuntimeError("the loss was not reported, or not survived")
    return len(actors)


def sameness() -> None:
    def rows(scratch: Path) -> Iterator[list[object]]:
        run(*SHORT, "--out", scratch / "one")
        table = exported(scratch / "one")

        def row(way: str, name: str) -> list[object]:
            return [way, exported(scratch / name) == table]

        run(*SHORT, "--workers", 2, "--out", scratch / "workers")
        yield row("two workers", "workers")
        for part in "012":
            run(*SHORT, "--shard", f"{part}/3", "--out", scratch / part)
        run("merge", *(scratch / part for part in "012"), "--out", scratch / "merged")
        yield row("three parts, merged", "merged")
        with _two_nodes() as cluster:
            run(*SHORT, "--ray", cluster.address, "--out", scratch / "ray")
            yield row("two Ray nodes", "ray")
            actors = _with_a_worker_killed(cluster, scratch / "killed")
            yield row(f"two Ray nodes, with one of {actors} workers killed", "killed")

    with TemporaryDirectory() as scratch:
        print_table(["way", "the export equals that of one process"], rows(Path(scratch)))


def speed() -> None:
    with TemporaryDirectory() as scratch:
        outs = [Path(scratch, name) for name in "12"]
        one, two = (run(*LONG, "--workers", out.name, "--out", out).seconds for out in outs)
        row = [f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}", exported(outs[0]) == exported(outs[1])]
    print_table(["one worker (s)", "two (s)", "times as fast", "same export"], [row])
