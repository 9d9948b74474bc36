"""Adapters for other libraries' attacks. Each keeps its defaults, with as many steps as the budget allows."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from advfrontier.config.quantities import ORDERS
from advfrontier.errors import InputError, describe, unknown_choice
from advfrontier.tasks.bench.outside import Meter, OutsideAttack

DENSE = ("l2", "linf")
CONVEX = ("l1", *DENSE)


class Adapter(NamedTuple):
    function: Callable[..., Any]
    """An attack function whose first argument is the library's module."""
    norms: tuple[str, ...] = tuple(ORDERS)
    takes_many_radii: bool = False


@dataclass(frozen=True)
class Library:
    module: str
    install: str
    adapters: Mapping[str, Adapter]
    unused: tuple[str, ...] = ()
    """Packages that it imports for features that no adapter uses."""

    def attack(self, prefix: str, name: str) -> OutsideAttack:
        if name not in self.adapters:
            raise unknown_choice(f"{prefix} attack", name, self.adapters)
        function, norms, takes_many_radii = self.adapters[name]
        label = f"{prefix}:{name}"
        return OutsideAttack(
            label, partial(function, _Loaded(self, self.load())), label, norms, takes_many_radii
        )

    def load(self) -> ModuleType:
        absent = [name for name in self.unused if importlib.util.find_spec(name) is None]
        sys.modules.update({name: _Empty(name) for name in absent})
        try:
            return importlib.import_module(self.module)
        except Exception as error:
            raise InputError(
                f"{self.module} cannot be imported ({describe(error)}). Install it with `{self.install}`."
            ) from error
        finally:
            for name in absent:
                del sys.modules[name]


@dataclass(frozen=True)
class _Loaded:
    """Stands for the module. A worker cannot simply import that, and so is made to `load` it."""

    _library: Library
    _module: ModuleType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Library.load, (self._library,)


class _Empty(ModuleType):
    models = Repo = None


def steps_within(budget: int, cost: float = 2, rounds: int = 1) -> int:
    """Steps for each round, leaving a few queries for the library's first and last passes."""
    return max(1, int((budget / rounds - 3) / cost))


_ALPHA = "\N{GREEK SMALL LETTER ALPHA}"


def _adv_lib_minimal(function: str, options: Callable[[str, int, int], dict[str, Any]]) -> Callable[..., Any]:
    def attack(attacks: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int) -> Any:
        return getattr(attacks, function)(model, x, y, **options(norm, budget, model.classes))

    return attack


def _adv_lib_fmn(norm: str, budget: int, classes: int) -> dict[str, Any]:
    return {
        "norm": ORDERS[norm],
        "steps": steps_within(budget),
        f"{_ALPHA}_init": 10 if norm == "linf" else 1,
    }


def _adv_lib_pdpgd(norm: str, budget: int, classes: int) -> dict[str, Any]:
    two_thirds = 23 if norm == "l0" else None
    return {"norm": ORDERS[norm], "num_steps": steps_within(budget), "proximal_operator": two_thirds}


def _adv_lib_alma(norm: str, budget: int, classes: int) -> dict[str, Any]:
    return {
        "distance": norm,
        "num_steps": steps_within(budget),
        "init_lr_distance": 0.5 if norm == "l1" else 0.1,
    }


def _adv_lib_fab(norm: str, budget: int, classes: int) -> dict[str, Any]:
    return {"norm": ORDERS[norm], "n_iter": steps_within(budget, classes + 1)}


def _adv_lib_apgd(
    attacks: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: Tensor
) -> Any:
    loss = "dlr" if model.classes > 2 else "ce"
    options = {"n_iter": steps_within(budget - 6), "loss_function": loss, "use_large_reps": norm == "l1"}
    return attacks.apgd(model, x, y, eps, ORDERS[norm], **options)


ADV_LIB = Library(
    "adv_lib.attacks",
    "pip install tqdm && pip install --no-deps adv-lib",
    {
        "fmn": Adapter(_adv_lib_minimal("fmn", _adv_lib_fmn)),
        "pdpgd": Adapter(_adv_lib_minimal("pdpgd", _adv_lib_pdpgd)),
        "alma": Adapter(_adv_lib_minimal("alma", _adv_lib_alma), ("l1", "l2")),
        "ddn": Adapter(
            _adv_lib_minimal("ddn", lambda _, q, c: {"steps": steps_within(q), "levels": None}), ("l2",)
        ),
        "pdgd": Adapter(_adv_lib_minimal("pdgd", lambda _, q, c: {"num_steps": steps_within(q)}), ("l2",)),
        "sigma-zero": Adapter(
            _adv_lib_minimal("sigma_zero", lambda _, q, c: {"num_steps": steps_within(q)}), ("l0",)
        ),
        "vfga": Adapter(_adv_lib_minimal("vfga", lambda *_: {"targeted": False}), ("l0",)),
        "fab": Adapter(_adv_lib_minimal("fab", _adv_lib_fab), CONVEX),
        "deepfool": Adapter(_adv_lib_minimal("df", lambda norm, q, c: {"norm": ORDERS[norm]}), DENSE),
        "superdeepfool": Adapter(_adv_lib_minimal("sdf", lambda *_: {}), ("l2",)),
        "apgd": Adapter(_adv_lib_apgd, CONVEX, takes_many_radii=True),
    },
    unused=("visdom", "torchvision"),
)


def _art_run(art: Any, kind: str, model: Meter, x: Tensor, y: Tensor | None, **options: Any) -> Any:
    device = "gpu" if x.is_cuda else "cpu"
    classifier = art.estimators.classification.PyTorchClassifier(
        model,
        nn.CrossEntropyLoss(),
        tuple(x.shape[1:]),
        model.classes,
        clip_values=(0, 1),
        device_type=device,
    )
    attack = getattr(art.attacks.evasion, kind)(classifier, batch_size=len(x), verbose=False, **options)
    labels = None if y is None else nn.functional.one_hot(y, model.classes).cpu().numpy()
    return attack.generate(x.cpu().numpy(), labels)


def _art_pgd(art: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float) -> Any:
    options = {"norm": ORDERS[norm], "eps": eps, "eps_step": eps / 4, "max_iter": steps_within(budget)}
    return _art_run(art, "ProjectedGradientDescent", model, x, y, **options)


def _art_apgd(art: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float) -> Any:
    options = {"norm": ORDERS[norm], "eps": eps, "eps_step": 2 * eps, "max_iter": steps_within(budget, 4)}
    return _art_run(art, "AutoProjectedGradientDescent", model, x, y, nb_random_init=1, **options)


def _art_deepfool(art: Any, model: Meter, x: Tensor, y: Tensor, budget: int) -> Any:
    """It may stall on the boundary, and overshoots only at its end, which it must therefore reach."""
    steps = min(steps_within(budget, model.classes + 3) - 1, 100)
    return _art_run(art, "DeepFool", model, x, None, epsilon=0.02, max_iter=max(steps, 1))


def _art_jsma(art: Any, model: Meter, x: Tensor, y: Tensor) -> Any:
    return _art_run(art, "SaliencyMapMethod", model, x, None, theta=1.0)


ART = Library(
    "art",
    "pip install adversarial-robustness-toolbox",
    {
        "pgd": Adapter(_art_pgd, DENSE),
        "apgd": Adapter(_art_apgd, CONVEX),
        "deepfool": Adapter(_art_deepfool, ("l2",)),
        "jsma": Adapter(_art_jsma, ("l0",)),
    },
)


def _autoattack_suite(library: Any, model: Meter, x: Tensor, norm: str, eps: float) -> Any:
    suite = library.AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0, device=x.device)
    suite.apgd_targeted.n_target_classes = min(suite.apgd_targeted.n_target_classes, model.classes - 1)
    suite.fab.n_target_classes = min(suite.fab.n_target_classes, model.classes - 1)
    return suite


def _autoattack_standard(library: Any, model: Meter, x: Tensor, y: Tensor, norm: str, eps: float) -> Any:
    return _autoattack_suite(library, model, x, norm, eps).run_standard_evaluation(x, y, batch_size=len(x))[0]


def _autoattack_apgd_ce(
    library: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float
) -> Any:
    attack = _autoattack_suite(library, model, x, norm, eps).apgd
    attack.n_iter = attack.n_iter_orig = steps_within(budget - 6)
    attack.n_restarts = 1
    return attack.perturb(x, y)


def _autoattack_apgd_t(
    library: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float
) -> Any:
    attack = _autoattack_suite(library, model, x, norm, eps).apgd_targeted
    attack.n_target_classes = min(attack.n_target_classes, max(1, budget // 60))
    attack.n_iter = attack.n_iter_orig = steps_within(budget, rounds=attack.n_target_classes)
    attack.n_restarts = 1
    return attack.perturb(x, y)


def _autoattack_fab_t(library: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int) -> Any:
    # It skips a sample that is broken within its radius. With none that small, every target is tried.
    attack = _autoattack_suite(library, model, x, norm, 0.0).fab
    attack.targeted, attack.n_iter = True, steps_within(budget, cost=3, rounds=attack.n_target_classes)
    return attack.perturb(x, y)


def _autoattack_square(
    library: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float
) -> Any:
    attack = _autoattack_suite(library, model, x, norm, eps).square
    attack.n_queries, attack.rescale_schedule = steps_within(budget, cost=1), True
    return attack.perturb(x, y)


AUTOATTACK = Library(
    "pyautoattack",
    "pip install --no-deps pyautoattack",
    {
        "standard": Adapter(_autoattack_standard, CONVEX),
        "apgd-ce": Adapter(_autoattack_apgd_ce, CONVEX),
        "apgd-t": Adapter(_autoattack_apgd_t, CONVEX),
        "fab-t": Adapter(_autoattack_fab_t, CONVEX),
        "square": Adapter(_autoattack_square, CONVEX),
    },
)


def _foolbox_run(foolbox: Any, attack: Any, model: Meter, x: Tensor, y: Tensor, **radius: float) -> Any:
    return attack.run(foolbox.PyTorchModel(model, bounds=(0, 1), device=x.device), x, y, **radius)


def _foolbox_minimal(build: Callable[[Any, str, int], Any]) -> Callable[..., Any]:
    def attack(foolbox: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int) -> Any:
        return _foolbox_run(foolbox, build(foolbox.attacks, norm, budget), model, x, y)

    return attack


def _foolbox_fmn(attacks: Any, norm: str, budget: int) -> Any:
    if norm == "linf":
        return attacks.LInfFMNAttack(steps=steps_within(budget), max_stepsize=10)
    return getattr(attacks, f"{norm.capitalize()}FMNAttack")(steps=steps_within(budget))


def _foolbox_cw(attacks: Any, norm: str, budget: int) -> Any:
    return attacks.L2CarliniWagnerAttack(5, steps_within(budget, rounds=5), stepsize=0.1, initial_const=0.1)


def _foolbox_ead(attacks: Any, norm: str, budget: int) -> Any:
    return attacks.EADAttack(5, steps_within(budget, rounds=5), initial_const=0.1, decision_rule="L1")


def _foolbox_pgd(foolbox: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float) -> Any:
    kind = "SparseL1DescentAttack" if norm == "l1" else f"{norm.capitalize()}PGD"
    return _foolbox_run(
        foolbox, getattr(foolbox.attacks, kind)(steps=steps_within(budget)), model, x, y, epsilon=eps
    )


FOOLBOX = Library(
    "foolbox",
    "pip install foolbox",
    {
        "fmn": Adapter(_foolbox_minimal(_foolbox_fmn)),
        "ddn": Adapter(
            _foolbox_minimal(lambda attacks, _, q: attacks.DDNAttack(steps=steps_within(q))), ("l2",)
        ),
        "deepfool": Adapter(
            _foolbox_minimal(
                lambda attacks, norm, _: getattr(attacks, f"{norm.capitalize()}DeepFoolAttack")()
            ),
            DENSE,
        ),
        "cw": Adapter(_foolbox_minimal(_foolbox_cw), ("l2",)),
        "ead": Adapter(_foolbox_minimal(_foolbox_ead), ("l1",)),
        "pgd": Adapter(_foolbox_pgd, CONVEX),
    },
    unused=("git", "requests"),
)


def _torchattacks_pgd(
    attacks: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float
) -> Any:
    kind = attacks.PGD if norm == "linf" else attacks.PGDL2
    return kind(model, eps=eps, alpha=eps / 4, steps=steps_within(budget))(x, y)


def _torchattacks_apgd(
    attacks: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float
) -> Any:
    return attacks.APGD(model, norm.capitalize(), eps, steps_within(budget))(x, y)


def _torchattacks_fab(attacks: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int) -> Any:
    steps = steps_within(budget, model.classes + 2)
    return attacks.FAB(model, norm.capitalize(), x[0].numel(), steps, n_classes=model.classes)(x, y)


def _torchattacks_deepfool(attacks: Any, model: Meter, x: Tensor, y: Tensor) -> Any:
    return attacks.DeepFool(model)(x, y)


def _torchattacks_cw(attacks: Any, model: Meter, x: Tensor, y: Tensor, budget: int) -> Any:
    return attacks.CW(model, steps=steps_within(budget))(x, y)


def _torchattacks_ead(attacks: Any, model: Meter, x: Tensor, y: Tensor, budget: int) -> Any:
    steps = steps_within(budget, cost=3, rounds=5)
    return attacks.EADL1(model, binary_search_steps=5, max_iterations=steps, initial_const=0.1, beta=0.01)(
        x, y
    )


def _torchattacks_sparsefool(attacks: Any, model: Meter, x: Tensor, y: Tensor) -> Any:
    return attacks.SparseFool(model)(x, y)


TORCHATTACKS = Library(
    "torchattacks",
    "pip install --no-deps torchattacks",
    {
        "pgd": Adapter(_torchattacks_pgd, DENSE),
        "apgd": Adapter(_torchattacks_apgd, DENSE),
        "fab": Adapter(_torchattacks_fab, DENSE),  # its l1 form raises
        "deepfool": Adapter(_torchattacks_deepfool, ("l2",)),
        "cw": Adapter(_torchattacks_cw, ("l2",)),
        "ead": Adapter(_torchattacks_ead, ("l1",)),
        "sparsefool": Adapter(_torchattacks_sparsefool, ("l0", "l1")),
    },
)
