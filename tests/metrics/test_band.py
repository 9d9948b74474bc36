"""Certified beside attacked accuracy, and the bounds on DOI, on models whose distances are known."""

import csv
import io
import json
import shutil
from itertools import product

import numpy as np
import pytest
from problems import Threshold, data_with_distances, stopped_before

import advfrontier as af
from advfrontier.metrics import areas
from advfrontier.metrics.band import Band
from advfrontier.runs.run import Run

TRUE = {
    "exact": np.tile([0.1, 0.2, 0.3], 4),
    "half": np.tile([0.2, 0.0, 0.41], 4),
    "bare": np.tile([0.05, 0.25, 0.15], 4),
}
DATA = data_with_distances(*TRUE.values())
PROVED = {"exact": 12, "half": 6}
"""How many samples of each get a certificate."""


def true_doi(distances):
    return distances.sum(1) / distances.max(0).sum()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for k, name in enumerate(TRUE):
        af.evaluate(Threshold(k), DATA, "linf", budget=400, name=name, out=root / name)
        if name in PROVED:
            af.certify(Threshold(k), DATA, method="crown", samples=PROVED[name], out=root / name)
    return {name: root / name for name in TRUE}


def lower_of(runs, name):
    return np.where(np.isnan(af.load(runs[name]).certified("linf")), 0, TRUE[name])


def rows_of(ranking):
    return {row["model"]: row for row in ranking.to_dict()["rankings"]["linf"]}


def test_a_proof_covers_the_closed_ball_unless_the_attack_broke_the_sample_there():
    band = Band(
        np.array([0.1, 0.1, 0, 0, np.nan, 0.3, np.inf]), np.array([0.2, 0.1, 0.2, 0, 1, np.nan, np.inf])
    )
    assert np.flatnonzero(band.certified(0)).tolist() == [0, 1, 2, 6]
    assert np.flatnonzero(band.certified(0.1)).tolist() == [0, 6]
    assert np.flatnonzero(band.certified(np.nextafter(0.1, 1))).tolist() == [6]
    assert band.lower.tolist() == [0.1, 0.1, 0, 0, 0, 0, np.inf] and band.upper[5] == np.inf


def test_one_contradiction_voids_every_certificate():
    band = Band(np.array([0.3, 0.3]), np.array([0.2, 0.5]))
    assert band.accuracy(0.1) == 0 and not band.lower.any()


@pytest.mark.parametrize("seed", range(5))
def test_the_bounds_on_doi_hold_any_true_distances_and_are_reached(seed):
    rng = np.random.default_rng(seed)
    lower, upper = np.sort(rng.random((2, 3, 3)), axis=0)
    least, most = areas.doi_bounds(lower, upper, areas.defence_limit(upper))
    corners = np.reshape(list(product((0, 1), repeat=9)), (-1, 3, 3))
    scores = np.array([true_doi(lower + (upper - lower) * at) for at in (*corners, *rng.random((500, 3, 3)))])
    assert scores.min(0) == pytest.approx(least) and scores.max(0) == pytest.approx(most)


def test_rank_gives_the_band_of_the_true_distances(runs):
    rows, true = rows_of(af.rank(runs.values(), eps=0.12)), np.array(list(TRUE.values()))
    assert list(rows) == ["half", "exact", "bare"]
    assert [rows[name]["certificates"] for name in TRUE] == [12, 6, 0]
    lower = np.array([lower_of(runs, name) for name in TRUE])
    for k, (name, row) in enumerate((name, rows[name]) for name in TRUE):
        is_own = np.arange(3)[:, None] == k
        ends = [true_doi(np.where(is_own, *sides))[k] for sides in ((lower, true), (true, lower))]
        assert [row["doi_min"], row["doi_max"]] == pytest.approx(ends, abs=5e-3)
        assert row["doi_min"] <= true_doi(true)[k] <= row["doi_max"]
        assert row["certified_accuracy"] == {"0.12": np.mean(lower[k] > 0.12)}
        assert row["robust_accuracy"] == {"0.12": np.mean(TRUE[name] > 0.12)}
    assert rows["bare"]["doi_min"] == 0 and rows["exact"]["doi_max"] > rows["exact"]["doi"] + 0.05


def test_every_format_has_the_band_and_none_has_it_without_certificates(runs, command):
    def printed(form, *names):
        return command("rank", *map(runs.get, names), "--eps", 0.12, "--format", form)[1]

    for form in ("table", "json", "csv", "markdown", "latex"):
        assert "certified" in printed(form, "exact", "bare") and "certifi" not in printed(form, "bare")
    first = next(csv.DictReader(io.StringIO(printed("csv", "exact", "bare"))))
    document = json.loads(printed("json", "exact", "bare"))["rankings"]["linf"][0]
    assert float(first["certified at 0.12"]) == float(first["at 0.12"]) == 2 / 3
    assert (float(first["at least"]), float(first["at most"])) == (document["doi_min"], document["doi_max"])


def test_against_a_pool_the_frontier_stays_as_it_was_frozen(runs, tmp_path):
    af.rank([runs["bare"]], freeze=tmp_path / "pool.json")
    rows = rows_of(af.rank([runs["exact"]], pool=tmp_path / "pool.json"))
    true = np.minimum(TRUE["exact"], 0.25).sum() / TRUE["bare"].sum()
    assert [rows["exact"]["doi_min"], rows["exact"]["doi_max"]] == pytest.approx([true, true], abs=5e-3)
    assert (rows["bare"]["doi_min"], rows["bare"]["doi_max"]) == (0, 1)


def test_a_contradicted_run_is_inconclusive_and_has_no_lower_bound(runs, monkeypatch):
    proved = Run.certified
    monkeypatch.setattr(Run, "certified", lambda run, norm: proved(run, norm) + np.eye(12)[0])
    with pytest.warns(RuntimeWarning, match="Trust no certificate"):
        ranking = af.rank([runs["exact"], runs["bare"]], eps=0.01)
    row = rows_of(ranking)["exact"]
    assert (ranking.verdict, row["doi_min"], row["certified_accuracy"]) == ("inconclusive", 0, {"0.01": 0})


def test_a_result_gives_its_certified_accuracy(runs):
    result = af.load(runs["exact"])
    assert result.certified_accuracy("linf", "30/255") == 2 / 3
    assert result.certified_accuracy("linf", [[0, 0.15], [0.25, 0.35]]).tolist() == [[1, 2 / 3], [1 / 3, 0]]
    assert result.certified_accuracy("linf", result.certified("linf")) == 1
    assert result.certified_accuracy("linf", result.distances("linf")) == 0
    assert af.load(runs["bare"]).certified_accuracy("linf", 0) == 0
    for norm, eps, words in (("l2", 0.1, "no norm 'l2'"), ("linf", -1, "radius")):
        with pytest.raises(af.InputError, match=words):
            result.certified_accuracy(norm, eps)
    with pytest.raises(af.InputError, match="each of the 12 samples"):
        result.certified_accuracy("linf", [0.1, 0.2], by_sample=True)


def test_a_sample_that_the_attack_did_not_finish_is_not_certified(runs, tmp_path):
    stopped_before(runs["exact"], "linf", tmp_path / "run")
    shutil.copytree(runs["exact"] / "certificates", tmp_path / "run/certificates", dirs_exist_ok=True)
    result = af.load(tmp_path / "run")
    assert result.certified("linf").min() > 0.09 and result.certified_accuracy("linf", 0.05) == 0


def test_the_report_of_one_run_has_certified_beside_attacked_accuracy(runs, tmp_path):
    tables = af.report([runs["half"]], out=tmp_path / "r.html", eps=0.3).to_dict()
    (row,) = [row for row in tables["accuracy-linf"] if row["radius"] == 0.3]
    assert (row["robust accuracy"], row["certified"]) == (1 / 3, np.mean(lower_of(runs, "half") > 0.3))


@pytest.mark.thorough
def test_the_slider_has_certified_beside_attacked_accuracy(runs, tmp_path, browser):
    af.report([runs["exact"], runs["bare"]], out=tmp_path / "r.html", eps=0.22)
    browser.get((tmp_path / "r.html").as_uri())
    assert browser.find_elements("css selector", "body[data-drawn]")
    cells = [cell.text for cell in browser.find_elements("css selector", ".at-radius :is(th, td)")]
    assert cells[3:] == ["certified", "1", "exact", "33.3%", "33.3%", "1", "bare", "33.3%", "0.0%"]
    assert browser.get_log("browser") == []
