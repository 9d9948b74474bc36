import errno
import os
import shutil

import numpy as np
import pytest
import torch
from problems import affine, exact_affine_distances, labelled
from worker_kit import MemoryLimited, assert_same_table

import advfrontier as af
from advfrontier.runs.run import open_run

pytestmark = pytest.mark.usefixtures("small_shards", "no_charts")
MODEL = affine(4)
DATA = labelled(MODEL, (24,), 20)


def rounded(batch):
    """Its checks call for remedies, so every kind of write happens."""
    return MODEL((batch * 16).round() / 16)


def evaluate(out, model=rounded, **options):
    return af.evaluate(model, DATA, ["l2", "linf"], budget=100, out=out, **options)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.sampled(2)
@pytest.mark.challenged
def test_a_disk_that_is_full_at_every_other_write_still_ends_in_the_same_table(
    tmp_path, monkeypatch, fake_backend, workers, recwarn, brief_challenges
):
    assert "remedies" in evaluate(tmp_path / "whole").warnings[-1]
    room, failures = 0, 0

    def fsync(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("os.fsync", fsync)
    while True:
        room = 3  # one is for the manifest
        try:
            evaluate(tmp_path / "run", workers=workers)
            break
        except af.InputError as error:
            assert "No space left" in str(error) and not list(tmp_path.rglob("*.part"))
            failures += 1
    assert failures >= 4
    assert_same_table(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize("impostor", ["000000.l0", "000001.l1", None])
@pytest.mark.sampled(2)
def test_a_damaged_unit_among_several_norms_is_named_and_ends_as_it_was(tmp_path, capfd, impostor):
    options = {"budget": 100, "progress": True}
    af.evaluate(MODEL, DATA, **options, out=tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "run")
    file = tmp_path / "run" / "shards" / "000000.l1.safetensors"
    if impostor:
        shutil.copy(file.with_stem(impostor), file)
    else:
        file.write_bytes(file.read_bytes()[:-8] + b"garbage!")
    with pytest.raises(af.InputError, match="is damaged"):
        af.load(tmp_path / "run").adversarials("l1")
    af.evaluate(MODEL, DATA, **options, out=tmp_path / "run")
    assert f"{file} is damaged" in capfd.readouterr().err
    assert_same_table(tmp_path / "whole", tmp_path / "run")


def test_ctrl_c_has_an_exit_code_of_its_own_and_loses_no_finished_unit(command, files, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("advfrontier.engine.diagnostics.review.challenges", interrupt)
    code, _, error = command("evaluate", *files, "--norm", "l2", "--budget", 100, "--out", tmp_path / "run")
    assert code == 130 and "run the same command again" in error
    result = af.load(tmp_path / "run")
    assert result.verdict == "inconclusive" and np.isfinite(result.distances("l2")).all()


@pytest.mark.parametrize(
    ("error", "workers"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), 1),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"), 2),
        (MemoryError(), 1),
    ],
)
def test_running_out_of_memory_halves_the_batch(tmp_path, monkeypatch, fake_backend, error, workers):
    monkeypatch.setattr("advfrontier.models.batches._CPU_WORKING_BYTES", 1 << 17)
    data = labelled(MODEL, (24,), 40)
    result = af.evaluate(
        MemoryLimited(MODEL, 16, error), data, "l2", budget=200, out=tmp_path, workers=workers
    )
    assert result.verdict == "trusted"
    assert open_run(tmp_path).manifest.layout.batch_rows == 16
    np.testing.assert_allclose(result.distances("l2"), exact_affine_distances(MODEL, *data, "l2"), rtol=0.01)


def test_memory_that_runs_out_before_the_search_is_named(command, files, monkeypatch, tmp_path):
    def exhaust(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")

    monkeypatch.setattr("advfrontier.engine.examination.examine", exhaust)
    code, _, error = command("evaluate", *files, "--out", tmp_path / "run")
    assert code == 3 and "Memory ran out" in error and "Traceback" not in error


def test_memory_that_never_suffices_is_an_error(monkeypatch):
    def exhaust(*arguments):
        raise MemoryError

    monkeypatch.setattr("advfrontier.engine.unit.search_by_need", exhaust)
    with pytest.raises(af.ModelError, match="even with batches of one row"):
        af.evaluate(MODEL, DATA, "l2")
