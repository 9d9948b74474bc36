"""Each method against values that are worked out here in NumPy, or that are exact for a linear model."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

from advfrontier.models.loaders.torch_files import Architecture, Network
from advfrontier.tasks.train.methods import (
    Awp,
    Ball,
    CutMix,
    Cutout,
    Distillation,
    Fast,
    Gaussian,
    Intervals,
    LabelSmoothing,
    Mixup,
    Oaat,
    PgdTraining,
    RecipePgd,
    Step,
    Trades,
    balls,
    logit_gap_bounds,
    perceived,
)

LAST = Step(1, 1)
IMAGES = Architecture(shape=(2, 6, 8), blocks=((3, 3), (4,)), dense=(7,), classes=4)
WEIGHTS = np.array([3.0, -1, 0.5, 2])
X = torch.tensor([[0.5, 0.4, 0.6, 0.5], [0.45, 0.5, 0.5, 0.4]])
Y = torch.tensor([1, 0])
MARGINS = (X.numpy() @ WEIGHTS - 2) * [1, -1]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def linear(weights=WEIGHTS):
    """Class 1's logit exceeds class 0's by `weights @ x - 2`."""
    network = Network(Architecture(shape=(len(weights),), dense=(), classes=2))
    weight = torch.tensor(np.stack([0 * weights, weights])).float()
    network.layers[0].load_state_dict({"weight": weight, "bias": torch.tensor([0.0, -2])})
    return network


def images(architecture=IMAGES, rows=4):
    network = Network(architecture)
    for name, weight in network.named_parameters():
        if name.endswith("weight"):  # by default, the logits would hardly depend on the input
            torch.nn.init.kaiming_normal_(weight)
    return network, torch.rand(rows, *architecture.shape), torch.arange(rows) % 4


def logits(network, x):
    return network(x).detach().double().numpy()


def cross_entropy(scores, targets):
    return -(targets * log_softmax(scores, 1)).sum(1).mean()


def seen_by(network):
    batches = []
    network.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].detach()))
    return batches


def test_the_recipes_pgd_trains_on_the_worst_point_within_its_reach():
    x, y = torch.tensor([[0.5, 0.5, 0.98]]), torch.tensor([1])
    loss = RecipePgd(start=0, steps=10).loss(linear(np.array([1.0, -1, -1])), x, y, LAST)
    assert loss.item() == pytest.approx(np.logaddexp(0, -(0.4 - 0.6 - 1 - 2)), abs=1e-6)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", np.inf)])
def test_the_attack_reaches_the_exact_worst_loss_of_a_linear_model(norm, dual):
    (ball,) = balls({norm: 0.2})
    loss = F.cross_entropy(linear()(ball.attack(linear(), X, Y, steps=30, size=0.5)), Y)
    exact = np.logaddexp(0, 0.2 * np.linalg.norm(WEIGHTS, dual) - MARGINS).mean()
    assert loss.item() == pytest.approx(exact, rel=1e-4)


def test_the_l1_attack_moves_on_from_a_feature_at_the_edge_of_the_box():
    x, (ball,) = torch.tensor([[0.1, 0.5, 0.5, 0.5]]), balls({"l1": 0.3})
    point = ball.attack(linear(), x, Y[:1], steps=60, size=0.1)
    np.testing.assert_allclose(point, [[0, 0.5, 0.5, 0.3]], atol=0.02)


@given(st.sampled_from([("linf", np.inf), ("l2", 2), ("l1", 1)]), st.floats(0.01, 3))
def test_attacked_points_stay_in_the_ball_and_the_box(norm, radius):
    network, x, y = images()
    point = balls({norm[0]: radius})[0].attack(network, x, y, 2)
    assert 0 <= point.min() <= point.max() <= 1 and network.training
    assert 0 < (point - x).flatten(1).norm(norm[1], dim=1).max() <= radius * 1.001


def test_the_radius_follows_its_ramp():
    for number, radius in ((1, 0.05), (2, 0.1), (4, 0.2), (8, 0.2)):
        loss = PgdTraining(eps={"linf": 0.2}, steps=10, ramp=0.5).loss(linear(), X, Y, Step(number, 8))
        assert loss.item() == pytest.approx(np.logaddexp(0, 6.5 * radius - MARGINS).mean())


def test_worst_case_training_chooses_the_norm_for_each_sample():
    # The second sample cannot move its steepest feature, so l1 gains 0.3 * 2 there, and linf 0.2 * 3.5.
    x, network = (
        torch.tensor([[0.5, 0.5, 0.02, 0.5], [0.0, 0.5, 0.5, 0.5]]),
        linear(np.array([9.0, -1, 1, 2])),
    )
    worst = PgdTraining(eps={"linf": 0.2, "l1": 0.35}, steps=100).worst(
        network, x, torch.tensor([1, 1]), LAST
    )
    np.testing.assert_allclose(worst[1], [0, 0.7, 0.3, 0.3], atol=1e-6)
    assert (worst[0] - x[0]).abs().sum() <= 0.3501 and worst[0, 0] < 0.21


def test_fast_training_takes_one_long_step_from_a_uniform_start():
    network = linear()
    seen, x = seen_by(network), X[:1].expand(500, -1)
    Fast(eps={"linf": 0.2}, stride=1.25, fall=0.2).loss(network, x, Y[:1].expand(500), LAST)
    start, end = (batch - x for batch in seen)
    assert start.abs().max() <= 0.2001 and start.std() == pytest.approx(0.2 / 3**0.5, rel=0.05)
    np.testing.assert_allclose(end, np.clip(start.numpy() - 0.25 * np.sign(WEIGHTS), -0.2, 0.2), atol=1e-6)


def test_a_collapse_that_clean_accuracy_hides_restores_the_best_epoch():
    x, y = torch.tensor([[1, 0.51], [0, 0.49]]), torch.tensor([1, 0])
    robust, fragile = linear(np.array([4.0, 0])), linear(np.array([0, 4.0]))
    assert fragile(x).argmax(1).equal(y)
    method = Fast(eps={"linf": 0.1}, fall=0.2)
    assert [method.roll_back(network, x, y) for network in (fragile, robust, robust, fragile)] == [
        *[None] * 3,
        3,
    ]
    assert fragile.layers[0].weight.equal(robust.layers[0].weight)


def test_trades_reaches_a_corner_and_charges_the_divergence_from_the_clean_prediction():
    network = linear()
    seen = seen_by(network)
    loss = Trades(eps={"linf": 0.2}, steps=10, beta=6, ramp=0).loss(network, X, Y, LAST)
    point = seen[-1]
    np.testing.assert_allclose(np.abs((point - X).numpy() @ WEIGHTS), 0.2 * 6.5, rtol=1e-5)
    clean, attacked = logits(network, X), logits(network, point)
    divergence = entropy(softmax(clean, 1), softmax(attacked, 1), axis=1).mean()
    assert loss.item() == pytest.approx(cross_entropy(clean, np.eye(2)[Y]) + 6 * divergence, rel=1e-5)
    # The bias moves both predictions, so this fails if the clean one is held constant.
    p, q = softmax(clean, 1)[:, 1], softmax(attacked, 1)[:, 1]
    gradient = p - Y.numpy() + 6 * (q - p + p * (1 - p) * (clean - attacked)[:, 1])
    loss.backward()
    assert network.layers[0].bias.grad[1].item() == pytest.approx(gradient.mean(), rel=1e-4)


def test_awp_gives_the_gradient_at_weights_moved_layer_by_layer():
    network, x, y = images()
    twin, before, seen = copy.deepcopy(network), copy.deepcopy(network), seen_by(network)
    loss = Awp(eps={"linf": 0.1}, steps=2, ramp=0, gamma=0.05).loss(network, x, y, LAST)
    loss.backward()
    F.cross_entropy(twin(seen[-1]), y).backward()
    for name, weight in twin.named_parameters():
        if name.endswith("weight"):
            weight.data += 0.05 * weight.data.norm() / weight.grad.norm() * weight.grad
    twin.zero_grad()
    (expected := F.cross_entropy(twin(seen[-1]), y)).backward()
    assert loss.item() == pytest.approx(expected.item()) and loss > F.cross_entropy(before(seen[-1]), y)
    for ours, theirs, old in zip(network.parameters(), twin.parameters(), before.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
        assert ours.equal(old)


@pytest.mark.parametrize(
    ("number", "radius", "beta", "softening"),
    [(2, 0.05, 2, 0), (20, 0.1, 2, 0), (35, 0.175, 3, 0.1), (40, 0.2, 4, 0)],
)
def test_oaat_follows_its_schedule(monkeypatch, number, radius, beta, softening):
    network, x, y = images()
    signs = torch.randn_like(x).sign()
    monkeypatch.setattr(Ball, "maximise", lambda ball, *_: x + ball.radius * signs)
    loss = Oaat(eps={"linf": 0.2}, steps=1, beta=2, gamma=0).loss(network, x, y, Step(number, 40))
    clean, near, far = (logits(network, x + size * signs) for size in (0, radius, 0.3))
    target = (1 - softening) * softmax(clean, 1) + softening * softmax(far, 1)
    divergence = entropy(target, softmax(near, 1), axis=1).mean()
    assert loss.item() - cross_entropy(clean, np.eye(4)[y]) == pytest.approx(beta * divergence, rel=0.01)


def test_oaat_measures_lpips_and_its_late_attack_stays_closer_by_it():
    network, x, y = images()
    method, (ball,) = Oaat(eps={"linf": 0.2}, steps=10, beta=2, gamma=0), balls({"linf": 0.2})

    def lpips(point):
        total = 0
        for end in (2, 5, 8):  # after each convolution's ReLU
            a, b = (logits(network.layers[:end], batch) for batch in (x, point))
            a, b = (one / (np.linalg.norm(one, axis=1, keepdims=True) + 1e-12) for one in (a, b))
            total += ((a - b) ** 2).sum(1).mean((1, 2))
        return np.sqrt(total)

    free, close = method._attack(ball, network, x, y), method._close_attack(ball, network, x, y, 100)
    ours = (perceived(network, free)[1] - perceived(network, x)[1]).norm(dim=1)
    np.testing.assert_allclose(ours.detach(), lpips(free), rtol=1e-4)
    assert lpips(close).mean() < lpips(free).mean() / 2


@given(st.booleans(), st.floats(0, 0.5))
def test_interval_bounds_hold_at_sampled_points(strided, radius):
    network, x, y = images(IMAGES.with_strides() if strided else IMAGES)
    bounds = logit_gap_bounds(network, x, y, radius)
    for shift in (*torch.rand(5, *x.shape) * 2 - 1, *torch.randn(5, *x.shape).sign()):
        scores = network((x + radius * shift).clamp(0, 1))
        assert (scores - scores.gather(1, y[:, None]) <= bounds + 1e-6).all()


def test_interval_training_starts_with_bounds_that_do_not_grow_with_depth():
    network, x, y = images(Architecture(shape=(64,), dense=(64,) * 12, classes=4))
    assert logit_gap_bounds(network, x, y, 0.01).max() > 1e6
    Intervals(eps={"linf": 0.01}).initialise(network)
    assert logit_gap_bounds(network, x, y, 0.01).max() < 10


@pytest.mark.parametrize(("number", "share"), [(1, 0), (7, 0.4), (16, 1), (30, 1)])
def test_interval_training_is_exact_on_a_linear_model_along_its_schedule(number, share):
    loss = Intervals(eps={"linf": 0.2}, kappa=0.3, ramp=0.5).loss(linear(), X, Y, Step(number, 30))
    clean, worst = (np.logaddexp(0, 6.5 * radius - MARGINS).mean() for radius in (0, 0.2 * share))
    assert loss.item() == pytest.approx((1 - 0.7 * share) * clean + 0.7 * share * worst)


def test_gaussian_noise_has_its_deviation_and_is_not_clipped():
    network, x, y = images(rows=100)
    seen = seen_by(network)
    loss = Gaussian(sigma=0.5).loss(network, x, y, LAST)
    assert (seen[0] - x).std() == pytest.approx(0.5, rel=0.03) and seen[0].min() < 0
    assert loss.item() == pytest.approx(cross_entropy(logits(network, seen[0]), np.eye(4)[y]))


def test_label_smoothing_shares_its_mass_among_the_other_classes():
    network, x, y = images(rows=3)
    targets = np.where(np.eye(4)[y], 0.7, 0.1)
    loss = LabelSmoothing(smoothing=0.3).loss(network, x, y, LAST)
    assert loss.item() == pytest.approx(cross_entropy(logits(network, x), targets))


def test_distillation_trains_teacher_and_student_at_the_temperature():
    teacher, student, method = linear(9 * WEIGHTS), linear(), Distillation(temperature=20)

    def train(teaching):
        expected = cross_entropy(logits(teacher, X) / 20, np.eye(2)[Y])
        assert teaching.loss(teacher, X, Y, LAST).item() == pytest.approx(expected)
        return teacher

    method = method.prepared(train)
    expected = cross_entropy(logits(student, X) / 20, softmax(logits(teacher, X) / 20, 1))
    assert method.loss(student, X, Y, LAST).item() == pytest.approx(expected)


def test_cutout_blacks_out_one_rectangle_of_each_image():
    network, x, y = images(rows=200)
    seen = seen_by(network)
    Cutout(side=0.5).loss(network, x, y, LAST)
    holes = seen[0] != x
    assert not seen[0][holes].any() and holes[:, 0].equal(holes[:, 1]) and holes.any(0).all()
    heights, widths = holes[:, 0].any(2).sum(1), holes[:, 0].any(1).sum(1)
    assert (heights * widths).equal(holes[:, 0].sum((1, 2)))
    assert set(heights.tolist()) == {2, 3} and set(widths.tolist()) == {2, 3, 4}


@given(st.sampled_from([Mixup, CutMix]), st.floats(0.2, 5))
def test_mixed_labels_weigh_as_much_as_their_share_of_the_pixels(kind, alpha):
    # Image k lights channel k alone, so the channels of a mixture show what it is made of.
    network, _, y = images(IMAGES.model_copy(update={"shape": (4, 6, 8)}))
    seen = seen_by(network)
    loss = kind(alpha=alpha).loss(network, torch.eye(4)[:, :, None, None].repeat(1, 1, 6, 8), y, LAST)
    shares = seen[0].mean((2, 3)).numpy()
    assert loss.item() == pytest.approx(cross_entropy(logits(network, seen[0]), shares), rel=1e-5)
    assert kind is Mixup or set(seen[0].unique().tolist()) == {0, 1}


@pytest.mark.parametrize(("alpha", "variance"), [(0.2, 1 / 5.6), (4, 1 / 36)])
def test_mixup_draws_its_weight_from_the_beta_distribution(alpha, variance):
    network, y = linear(), torch.zeros(4).long()
    seen = seen_by(network)
    for _ in range(300):
        Mixup(alpha=alpha).loss(network, torch.eye(4), y, LAST)
    own = [batch.diagonal().min() for batch in seen if not batch.equal(torch.eye(4))]
    assert np.var(own) == pytest.approx(variance, rel=0.2)
