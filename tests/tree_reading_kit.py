"""Small tables, and a comparison of trees that were read with the model's own answers on a user's table."""

import numpy as np
import pandas as pd

from advfrontier.config.problem import Options
from advfrontier.engine.problem import open_problem

ROWS = 150


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def table(rng, classes=2, missing=False, grades=None, dtype=None):
    """`a` lies on a grid through 0, so that leaves tie and zeros are common."""
    dtype = dtype or pick(rng, [np.float32, np.float64])
    x = np.column_stack([rng.integers(-2, 4, ROWS) / 4, rng.standard_normal(ROWS), 1 + 50 * rng.random(ROWS)])
    codes, holes = (
        rng.integers(len(grades or [0]), size=ROWS),
        missing & (rng.random(x.shape) < [0.15, 0.15, 0]),
    )
    signal = 2 * x[:, 0] * (-1) ** holes[:, 1] + x[:, 1] + x[:, 2] / 25 + 2 * (codes % 2) - 2 * (x[:, 0] == 0)
    y = pd.qcut(signal + 0.5 * rng.standard_normal(ROWS), classes, labels=False)
    frame = pd.DataFrame(np.where(holes, np.nan, x).astype(dtype), columns=["a", "b", "c"])
    return frame.assign(grade=[grades[code] for code in codes]) if grades else frame, y


def opened(model, x, y, **options):
    """The classifier, the description of the domain, and the samples."""
    with open_problem(model, (x, y), None, Options(**options)) as problem:
        return problem.classifier, problem.origin.spec.domain, problem.samples


def why_not(model, x, y, **options):
    classifier = opened(model, x, y, **options)[0]
    assert classifier.trees is None
    return classifier.why_no_trees


def points_beside_edges(trees, domain, clean):
    """Each value of each variable, in a few clean rows, and then mixtures of those."""
    rng, flags, parts = np.random.default_rng(0), {one.feature: one.flag for one in domain.missing}, [clean]
    low, high = (np.broadcast_to(edge, clean.shape[1]) for edge in (domain.low, domain.high))
    for variable in trees.variables:
        k, values = variable.features[0], np.eye(len(variable.features))
        if variable.edges is not None:
            edges = variable.edges.astype(clean.dtype)
            assert np.array_equal(edges, variable.edges)
            assert (np.diff(variable.edges) > 0).all()
            values = np.concatenate([np.nextafter(edges, -np.inf), edges, np.nextafter(edges, np.inf) + 0])
            values = np.concatenate([values, [0], rng.uniform(low[k], high[k], 30)])
            values = np.concatenate([np.floor(values), np.ceil(values)]) if k in domain.integer else values
            values = values[(low[k] <= values) & (values <= high[k]), None]
        if k in domain.immutable:
            continue
        points = np.vstack(parts)[rng.integers(sum(map(len, parts)), size=6 * len(values))]
        points[::2] = clean[rng.integers(len(clean), size=len(points[::2]))]
        points[:, variable.features] = values.repeat(6, 0)
        if k in flags:
            points[:, flags[k]] = rng.random(len(points)) < 0.15
        parts.append(points)
    return np.vstack(parts)


def as_given(points, samples, like):
    if not isinstance(like, pd.DataFrame):
        return points[:, : like.shape[1]].astype(like.dtype)
    return samples.columns.decoded(points)[like.columns].astype(like.dtypes)


def check_reading(model, x, y, served=None, convert=lambda given: given, **options):
    """`served` has the model's `predict`, and its `predict_proba` if it has one."""
    classifier, domain, samples = opened(model, convert(x), y, **options)
    trees, served = classifier.trees, served or model
    assert trees is not None, classifier.why_no_trees
    clean = samples.raw(range(len(samples)))
    points = points_beside_edges(
        trees, domain, clean if classifier.takes_exactly(clean) else clean.astype("f4")
    )
    marked = points.copy()
    for one in domain.missing:
        marked[points[:, one.flag] == 1, one.feature] = np.nan
    scores = trees.scores(marked)
    given = convert(as_given(points if isinstance(x, pd.DataFrame) else marked, samples, x))
    shares = np.asarray(served.predict_proba(given)) if hasattr(served, "predict_proba") else None
    if "threshold" in options:
        predicted = 1 * (shares[:, -1] > options["threshold"])
    else:
        names = list(getattr(served, "classes_", range(scores.shape[1])))
        predicted = np.array([names.index(label) for label in np.ravel(served.predict(given))])
    rounding = 1e-5 if trees.precision is np.float32 else 1e-9
    assert (scores.max(1) - scores[np.arange(len(scores)), predicted]).max() <= rounding
    assert len(set(predicted)) > 1
    if shares is not None and scores.shape[1] == 2:  # a larger lead never has a smaller probability
        assert np.diff(shares[np.argsort(scores[:, 1] - scores[:, 0]), -1]).min() >= -1e-5
    elif shares is not None:
        assert np.diff(np.take_along_axis(shares, scores.argsort(1), 1)).min() >= -1e-5
    return trees
