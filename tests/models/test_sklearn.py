"""scikit-learn's models are searched in a torch variant, and decided by their own `predict`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from problems import NORMS, affine, exact_affine_distances
from scipy.optimize import nnls
from scipy.sparse import csr_matrix
from sklearn import (
    calibration,
    compose,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_selection,
    impute,
    kernel_approximation,
    linear_model,
    model_selection,
    multiclass,
    naive_bayes,
    neighbors,
    preprocessing,
    random_projection,
    svm,
)
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.tree import DecisionTreeClassifier

import advfrontier as af
from advfrontier.data.samples import Samples
from advfrontier.engine.executor import pickled
from advfrontier.models.loaders.estimators import from_estimator
from advfrontier.models.model import TableUse
from advfrontier.runs.columns import Columns

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)
FEATURES = 5


def noisy_classes(classes, count=120, seed=0):
    """They overlap, so that votes are often close or tied."""
    rng = np.random.default_rng(seed)
    x = rng.random((count, FEATURES))
    return x, (x[:, :classes] + 0.25 * rng.standard_normal((count, classes))).argmax(1)


POINTS = torch.from_numpy(np.random.default_rng(1).random((400, FEATURES)))


def opened(estimator, points=POINTS[:16], columns=None, probabilities=False):
    model = from_estimator(estimator)
    samples = Samples(points.numpy(), len(points), None, columns=columns)
    return model.for_table(model, TableUse(samples, points, abstains=probabilities))


def behind(*steps):
    return make_pipeline(*steps, LogisticRegression(C=30))


def assert_gradient_is_right(function, points):
    points, step = points.clone().requires_grad_(), 1e-7 * POINTS[-len(points) :].flip(1)
    (gradient,) = torch.autograd.grad(function(points)[:, 1].sum(), points)
    real = (function(points + step) - function(points - step))[:, 1].detach() / 2
    assert real.abs().max() > 0
    np.testing.assert_allclose((gradient * step).sum(1), real, rtol=1e-3, atol=1e-4 * float(real.abs().max()))


EXACT = [
    LogisticRegression(),
    linear_model.LogisticRegressionCV(Cs=2, cv=2),
    linear_model.SGDClassifier(loss="log_loss", random_state=0),
    linear_model.RidgeClassifier(),
    linear_model.RidgeClassifierCV(),
    linear_model.Perceptron(),
    svm.LinearSVC(),
    discriminant_analysis.LinearDiscriminantAnalysis(),
    discriminant_analysis.QuadraticDiscriminantAnalysis(),
    naive_bayes.GaussianNB(),
    naive_bayes.MultinomialNB(),
    naive_bayes.ComplementNB(),
    *(
        MLPClassifier((8, 6), activation, solver="lbfgs", max_iter=20, random_state=0)
        for activation in ("relu", "tanh", "logistic", "identity")
    ),
    multiclass.OneVsRestClassifier(svm.SVC()),
    multiclass.OneVsRestClassifier(naive_bayes.GaussianNB()),
    model_selection.GridSearchCV(behind("passthrough"), {"logisticregression__C": [1, 9]}, cv=2),
    calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2),
    calibration.CalibratedClassifierCV(naive_bayes.GaussianNB(), cv=2),
    ensemble.VotingClassifier(
        [("a", LogisticRegression()), ("b", naive_bayes.GaussianNB())], voting="soft", weights=[1, 3]
    ),
    feature_selection.RFE(LogisticRegression(), n_features_to_select=3),
    behind(preprocessing.StandardScaler(), decomposition.PCA(3, whiten=True)),
    behind(preprocessing.RobustScaler(), preprocessing.MaxAbsScaler(), decomposition.TruncatedSVD(3)),
    behind(preprocessing.MinMaxScaler((-1, 2), clip=True), preprocessing.PolynomialFeatures(3)),
    *(behind(preprocessing.Normalizer(norm)) for norm in ("l1", "l2", "max")),
    behind(impute.SimpleImputer(), feature_selection.SelectKBest(k=3)),
    behind(preprocessing.FunctionTransformer(np.log1p), kernel_approximation.RBFSampler(random_state=0)),
    behind(
        make_union(
            decomposition.FactorAnalysis(2), random_projection.SparseRandomProjection(3, random_state=0)
        )
    ),
    behind(
        compose.ColumnTransformer(
            [("a", preprocessing.StandardScaler(), [3, 0]), ("b", "drop", [1]), ("c", "passthrough", [])],
            remainder="passthrough",
            transformer_weights={"a": 2.0},
        )
    ),
]
VOTING = [
    *(svm.SVC(kernel=kernel, coef0=0.3) for kernel in ("rbf", "linear", "poly")),
    svm.SVC(kernel="sigmoid", gamma=0.5),
    svm.SVC(C=100, break_ties=True),
    svm.NuSVC(decision_function_shape="ovo"),
    multiclass.OneVsOneClassifier(LogisticRegression(C=100)),
    *(KNeighborsClassifier(k, weights=w) for k in (1, 2, 5, 40) for w in ("uniform", "distance")),
    *(
        KNeighborsClassifier(4, weights="distance", algorithm="brute", **metric)
        for metric in (
            *({"metric": name} for name in ("manhattan", "cosine", "sqeuclidean")),
            {"p": 3, "metric_params": {"w": np.arange(1.0, 6)}},
            {"metric": "seuclidean", "metric_params": {"V": np.arange(1.0, 6)}},
            {"metric": "mahalanobis", "metric_params": {"VI": np.eye(5) + 1}},
        )
    ),
    KNeighborsClassifier(1, metric="chebyshev"),
    make_pipeline(preprocessing.StandardScaler(), KNeighborsClassifier(4)),
    neighbors.NearestCentroid(),
    neighbors.NearestCentroid("manhattan"),
]


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("estimator", EXACT, ids=lambda estimator: type(estimator).__name__)
def test_an_exact_variant_gives_the_estimators_scores_and_decisions(estimator, classes):
    fitted = clone(estimator).fit(*noisy_classes(classes))
    model = opened(fitted)
    assert model.gradients and model.approximation is None
    assert np.array_equal(model.forward(POINTS).argmax(1), fitted.predict(POINTS.numpy()))
    np.testing.assert_allclose(model.forward(POINTS), model.original(POINTS), rtol=1e-6, atol=1e-6)
    assert_gradient_is_right(model.forward, POINTS[:8])
    if hasattr(fitted, "predict_proba"):
        shares = opened(fitted, probabilities=True).forward(POINTS.clone().requires_grad_()).exp()
        assert shares.requires_grad
        np.testing.assert_allclose(shares.detach(), fitted.predict_proba(POINTS.numpy()), atol=1e-9)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("estimator", VOTING, ids=lambda estimator: type(estimator).__name__)
def test_a_vote_has_scores_that_decide_as_it_does_and_meet_at_its_boundary(estimator, classes):
    fitted = clone(estimator).fit(*noisy_classes(classes))
    model = opened(fitted)
    scores, labels = model.approximation or model.forward, fitted.predict(POINTS.numpy())
    assert np.array_equal(scores(POINTS).argmax(1), labels)
    decided = model.original(POINTS)
    assert np.array_equal(decided if decided.ndim == 1 else decided.argmax(1), labels)
    assert_gradient_is_right(scores, POINTS[:8])

    differ = labels[:24] != labels[24:48]
    near, far, own = POINTS[:24][differ], POINTS[24:48][differ], labels[:24][differ]
    for _ in range(24):
        middle = (near + far) / 2
        stays = torch.from_numpy(fitted.predict(middle.numpy()) == own)[:, None]
        near, far = middle.where(stays, near), far.where(stays, middle)
    typical = scores(POINTS).topk(2).values.diff().abs().median()
    assert scores(near).topk(2).values.diff().abs().max() < 1e-4 * typical


@pytest.mark.parametrize(
    "estimator",
    [
        model_selection.FixedThresholdClassifier(LogisticRegression(), threshold=0.3),
        model_selection.FixedThresholdClassifier(LogisticRegression(), threshold=0.3, pos_label=0),
        model_selection.FixedThresholdClassifier(svm.SVC(), threshold=0.8, pos_label=0),
        model_selection.TunedThresholdClassifierCV(svm.LinearSVC(), scoring="f1", cv=2),
    ],
)
def test_a_threshold_moves_the_boundary(estimator):
    fitted = estimator.fit(*noisy_classes(2))
    assert np.array_equal(opened(fitted).approximation(POINTS).argmax(1), fitted.predict(POINTS.numpy()))


def test_categories_reach_the_encoders_as_they_were_fitted():
    rng = np.random.default_rng(0)
    kinds = {"home": ("own", "rent", "tent"), "grade": ("1", "2", "5"), "town": ("a", "b", "c")}
    frame = pd.DataFrame({name: rng.choice(values, 90) for name, values in kinds.items()})
    frame = frame.astype({"grade": int}).assign(pay=1e7 + rng.random(90))
    text = make_pipeline(
        impute.SimpleImputer(strategy="most_frequent"), preprocessing.OneHotEncoder(drop="first")
    )
    encoder = compose.make_column_transformer(
        (text, ["town", "home"]),
        (preprocessing.OrdinalEncoder(), ["home"]),
        remainder=preprocessing.StandardScaler(),
    )
    fitted = behind(encoder).fit(frame, rng.integers(3, size=90))
    columns = Columns(names=("pay", "town", "grade", "home"), categories=kinds)
    points = torch.tensor(pd.get_dummies(frame, columns=list(kinds))[columns.features].to_numpy(float))
    model = opened(fitted, points[:4], columns)
    assert model.gradients
    np.testing.assert_allclose(model.forward(points), fitted.decision_function(frame), atol=1e-6)


class Contrary(LogisticRegression):
    def predict(self, x):
        return (np.asarray(x)[:, 4] > 0.99) ^ super().predict(x)


class Renamed(LogisticRegression):
    """Changes nothing."""


def test_what_is_unknown_overridden_or_at_odds_with_its_variant_is_a_black_box(monkeypatch):
    data = noisy_classes(2)
    patched = LogisticRegression().fit(*data)
    patched.predict = Contrary().fit(*data).predict
    unknown = behind(preprocessing.FunctionTransformer(np.floor)), KNeighborsClassifier(weights=np.exp)
    for fitted in (Contrary().fit(*data), patched, *(estimator.fit(*data) for estimator in unknown)):
        model = opened(fitted)
        assert not model.gradients and model.approximation is None
        assert np.array_equal(model.forward(POINTS).argmax(1), fitted.predict(POINTS.numpy()))
    assert opened(Renamed().fit(*data)).gradients

    monkeypatch.setattr(LogisticRegression, "decision_function", lambda self, x: x[:, 0] - 0.5)
    assert not opened(LogisticRegression().fit(*data)).gradients
    monkeypatch.setattr(KNeighborsClassifier, "predict", lambda self, x: (x[:, 4] > 0.5).astype(int))
    assert opened(KNeighborsClassifier().fit(*data)).approximation is None


def test_probabilities_that_round_to_0_keep_their_order_and_gradient():
    fitted = MLPClassifier((4,), "identity", solver="lbfgs", random_state=0).fit(*noisy_classes(2))
    fitted.coefs_[-1] *= 1e4
    fitted.intercepts_[-1] *= 1e4
    assert (fitted.predict_proba(POINTS.numpy()) == 0).any(1).mean() > 0.9
    model = opened(fitted)
    assert model.gradients and model.forward(POINTS).min() > -100
    assert_gradient_is_right(model.forward, POINTS[:8])


def test_neighbours_are_found_across_blocks_of_a_sparse_training_set(monkeypatch):
    monkeypatch.setattr("advfrontier.models.loaders.sklearn_classifiers._BLOCK_POINTS", 4)
    x, y = noisy_classes(3)
    fitted = KNeighborsClassifier(7).fit(csr_matrix(x), y)
    assert np.array_equal(opened(fitted).approximation(POINTS).argmax(1), fitted.predict(POINTS.numpy()))


def test_a_variant_can_be_sent_to_a_worker():
    fitted = make_pipeline(preprocessing.StandardScaler(), KNeighborsClassifier()).fit(*noisy_classes(3))
    model = pickle.loads(pickled(from_estimator(fitted), with_own_code=True))
    scores = model.for_table(model, TableUse(Samples(POINTS.numpy(), 8, None), POINTS[:8])).approximation(
        POINTS
    )
    assert np.array_equal(scores.argmax(1), fitted.predict(POINTS.numpy()))


def test_a_linear_model_behind_a_scaler_has_the_exact_distances():
    x, y = (part.astype(kind) for part, kind in zip(noisy_classes(3), (np.float32, int), strict=True))
    fitted = behind(preprocessing.StandardScaler()).fit(x, y)
    weight = fitted[1].coef_ / fitted[0].scale_
    plain = affine(3, FEATURES).double()
    plain.weight.data = torch.tensor(weight)
    plain.bias.data = torch.tensor(fitted[1].intercept_ - weight @ fitted[0].mean_)
    x, y = x[:8], fitted.predict(x[:8])
    result = af.evaluate(fitted, (x, y), NORMS, budget=400)
    for norm in NORMS:
        exact = exact_affine_distances(plain, torch.from_numpy(x), torch.from_numpy(y), norm)
        assert result.distances(norm) == pytest.approx(exact, rel=0.01)
        assert (fitted.predict(result.adversarials(norm)) != y).all()


def distance_to_another_cell(point, own, others):
    """In the unit box: the least of one QP for each other point, as in Wang, Liu, Yi and Hsieh, 2019.

    Each is min |d| with G d >= h, which non-negative least squares solves (Lawson and Hanson, 1974).
    """
    eye, distances = np.eye(len(point)), []
    for other in others:
        gaps = (np.square(other - point).sum() - np.square(own - point).sum(1)) / 2
        system = np.c_[np.r_[other - own, eye, -eye], np.r_[gaps, -point, point - 1]].T
        residual = system @ nnls(system, last := np.eye(len(system))[-1])[0] - last
        distances.append(np.linalg.norm(residual[:-1] / residual[-1]))
    return min(distances)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("k", [1, 2])
def test_the_nearest_neighbours_distances_are_those_of_a_quadratic_program(k):
    """Weighted by distance, the nearer of two neighbours always wins."""
    train, classes = noisy_classes(3, 40)
    fitted, x = KNeighborsClassifier(k, weights="distance").fit(train, classes), POINTS[:12].numpy()
    y = fitted.predict(x)
    exact = [
        distance_to_another_cell(point, train[classes == label], train[classes != label])
        for point, label in zip(x, y, strict=True)
    ]
    result = af.evaluate(fitted, (x, y), "l2")
    ratios = result.distances("l2") / exact
    assert (fitted.predict(result.adversarials("l2")) != y).all()
    assert ratios.min() > 0.9999 and ratios.mean() < 1.02


def test_a_tie_goes_where_predict_sends_it():
    x, y = np.array([[0.1], [0.1], [0.5], [0.5], [0.9], [0.9]]), np.array([0, 0, 0, 1, 1, 1])
    result = af.evaluate(DecisionTreeClassifier().fit(x, y), (x, y), "linf", budget=300)
    assert result.distances("linf")[3:] == pytest.approx([0, 0.2, 0.2], abs=1e-3)


def test_a_tie_on_whole_numbers_is_a_success_for_a_linear_model():
    fitted = linear_model.Perceptron().fit([[0, 0], [9, 0]], [0, 1])
    fitted.coef_, fitted.intercept_ = np.array([[1.0, 0.0]]), np.array([-4.0])
    table = pd.DataFrame({"a": [7, 2], "b": [1, 3], "label": [1, 0]})
    column = {"range": [0, 9], "scale": 1, "integer": True}
    result = af.evaluate(fitted, table, "l1", schema={"columns": {"a": column, "b": column}}, budget=300)
    assert result.distances("l1").tolist() == [3, 3]


def test_a_lead_that_float32_would_lose_is_kept():
    fitted = KNeighborsClassifier(2, weights="distance").fit([[0.0], [1.0]], [0, 1])
    points = torch.tensor([[0.5 - 1e-10], [0.5 + 1e-10]], dtype=torch.float64)
    assert opened(fitted, points).original(points).float().argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize("classes", [3, 4])
def test_decisions_on_pairs_are_read_as_scores_of_classes(classes):
    def fit(shape):
        machine = svm.SVC(kernel=lambda a, b: a @ b.T, decision_function_shape=shape)
        return model_selection.GridSearchCV(machine, {"C": [9]}, cv=2).fit(*noisy_classes(classes))

    np.testing.assert_allclose(opened(fit("ovo")).original(POINTS), opened(fit("ovr")).original(POINTS))
