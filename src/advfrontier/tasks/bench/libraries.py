"""Adapters for other libraries' attacks. Each keeps its defaults, with as many steps as the budget allows."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from advfrontier.config.quantities import ORDERS
from advfrontier.errors import refusing, unknown_choice
from advfrontier.tasks.bench.outside import CountedModel, OutsideAttack

DENSE = ("l2", "linf")
CONVEX = ("l1", *DENSE)
L0, L1, L2 = ("l0",), ("l1",), ("l2",)
_ALPHA = "\N{GREEK SMALL LETTER ALPHA}"


class Call(NamedTuple):
    """What an adapter is given: the library's module, and the arguments of an attack function."""

    library: Any
    model: CountedModel
    x: Tensor
    y: Tensor
    norm: str
    budget: int
    eps: Any = None

    def steps(self, cost: float = 2, rounds: int = 1, spare: int = 0) -> int:
        """Steps of `cost` queries for each round, leaving a few for the library's first and last passes."""
        return max(1, int(((self.budget - spare) / rounds - 3) / cost))


class Adapter(NamedTuple):
    run: Callable[[Call], Any]
    norms: tuple[str, ...] = tuple(ORDERS)
    has_radius: bool = False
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
        adapter, label = self.adapters[name], f"{prefix}:{name}"
        self.load()  # a missing library is refused now, and a worker loads its own

        def at_radius(model: CountedModel, x: Tensor, y: Tensor, norm: str, budget: int, eps: Any) -> Any:
            return adapter.run(Call(self.load(), model, x, y, norm, budget, eps))

        def minimal(model: CountedModel, x: Tensor, y: Tensor, norm: str, budget: int) -> Any:
            return at_radius(model, x, y, norm, budget, None)

        function = at_radius if adapter.has_radius else minimal
        return OutsideAttack(label, function, label, adapter.norms, adapter.takes_many_radii)

    def load(self) -> ModuleType:
        absent = [name for name in self.unused if importlib.util.find_spec(name) is None]
        sys.modules.update({name: _Empty(name) for name in absent})
        try:
            with refusing(f"{self.module} cannot be imported", f"Install it with `{self.install}`."):
                return importlib.import_module(self.module)
        finally:
            for name in absent:
                del sys.modules[name]


class _Empty(ModuleType):
    models = Repo = None


def _adv_lib(call: Call, name: str, **options: Any) -> Any:
    return getattr(call.library, name)(call.model, call.x, call.y, **options)


def _adv_lib_fmn(call: Call) -> Any:
    first_step = {f"{_ALPHA}_init": 10 if call.norm == "linf" else 1}
    return _adv_lib(call, "fmn", norm=ORDERS[call.norm], steps=call.steps(), **first_step)


def _adv_lib_pdpgd(call: Call) -> Any:
    operator = 23 if call.norm == "l0" else None  # its name for the l2/3 norm
    return _adv_lib(call, "pdpgd", norm=ORDERS[call.norm], num_steps=call.steps(), proximal_operator=operator)


def _adv_lib_alma(call: Call) -> Any:
    first_step = 0.5 if call.norm == "l1" else 0.1
    return _adv_lib(call, "alma", distance=call.norm, num_steps=call.steps(), init_lr_distance=first_step)


def _adv_lib_fab(call: Call) -> Any:
    return _adv_lib(call, "fab", norm=ORDERS[call.norm], n_iter=call.steps(call.model.classes + 1))


def _adv_lib_apgd(call: Call) -> Any:
    loss = "dlr" if call.model.classes > 2 else "ce"
    options = {"n_iter": call.steps(spare=6), "loss_function": loss, "use_large_reps": call.norm == "l1"}
    return _adv_lib(call, "apgd", eps=call.eps, norm=ORDERS[call.norm], **options)


_ADV_LIB = {
    "fmn": Adapter(_adv_lib_fmn),
    "pdpgd": Adapter(_adv_lib_pdpgd),
    "alma": Adapter(_adv_lib_alma, L1 + L2),
    "ddn": Adapter(lambda call: _adv_lib(call, "ddn", steps=call.steps(), levels=None), L2),
    "pdgd": Adapter(lambda call: _adv_lib(call, "pdgd", num_steps=call.steps()), L2),
    "sigma-zero": Adapter(lambda call: _adv_lib(call, "sigma_zero", num_steps=call.steps()), L0),
    "vfga": Adapter(lambda call: _adv_lib(call, "vfga", targeted=False), L0),
    "fab": Adapter(_adv_lib_fab, CONVEX),
    "deepfool": Adapter(lambda call: _adv_lib(call, "df", norm=ORDERS[call.norm]), DENSE),
    "superdeepfool": Adapter(lambda call: _adv_lib(call, "sdf"), L2),
    "apgd": Adapter(_adv_lib_apgd, CONVEX, has_radius=True, takes_many_radii=True),
}


def _art(call: Call, name: str, **options: Any) -> Any:
    """Only those with a radius get the labels. JSMA would take them for targets."""
    art, model, x = call.library, call.model, call.x.cpu().numpy()
    device = "gpu" if call.x.is_cuda else "cpu"
    classifier = art.estimators.classification.PyTorchClassifier(
        model, nn.CrossEntropyLoss(), x.shape[1:], model.classes, clip_values=(0, 1), device_type=device
    )
    labels = None
    if call.eps is not None:
        labels = nn.functional.one_hot(call.y, model.classes).cpu().numpy()
        options |= {"norm": ORDERS[call.norm], "eps": call.eps}
    attack = getattr(art.attacks.evasion, name)(classifier, batch_size=len(x), verbose=False, **options)
    return attack.generate(x, labels)


def _art_pgd(call: Call) -> Any:
    return _art(call, "ProjectedGradientDescent", eps_step=call.eps / 4, max_iter=call.steps())


def _art_apgd(call: Call) -> Any:
    options = {"eps_step": 2 * call.eps, "max_iter": call.steps(4), "nb_random_init": 1}
    return _art(call, "AutoProjectedGradientDescent", **options)


def _art_deepfool(call: Call) -> Any:
    """It may stall on the boundary, and overshoots only at its end, which it must therefore reach."""
    steps = min(call.steps(call.model.classes + 3) - 1, 100)
    return _art(call, "DeepFool", epsilon=0.02, max_iter=max(steps, 1))


_ART = {
    "pgd": Adapter(_art_pgd, DENSE, has_radius=True),
    "apgd": Adapter(_art_apgd, CONVEX, has_radius=True),
    "deepfool": Adapter(_art_deepfool, L2),
    "jsma": Adapter(lambda call: _art(call, "SaliencyMapMethod", theta=1.0), L0),
}


def _autoattack(call: Call) -> Any:
    """FAB skips a sample that is broken within the radius. With a radius of 0, it tries every target."""
    norm, eps = call.norm.capitalize(), call.eps or 0.0
    suite = call.library.AutoAttack(call.model, norm=norm, eps=eps, seed=0, device=call.x.device)
    for attack in (suite.apgd_targeted, suite.fab):
        attack.n_target_classes = min(attack.n_target_classes, call.model.classes - 1)
    return suite


def _autoattack_standard(call: Call) -> Any:
    return _autoattack(call).run_standard_evaluation(call.x, call.y, batch_size=len(call.x))[0]


def _autoattack_apgd_ce(call: Call) -> Any:
    return _run_once(_autoattack(call).apgd, call, call.steps(spare=6))


def _autoattack_apgd_t(call: Call) -> Any:
    attack = _autoattack(call).apgd_targeted
    attack.n_target_classes = min(attack.n_target_classes, max(1, call.budget // 60))
    return _run_once(attack, call, call.steps(rounds=attack.n_target_classes))


def _run_once(apgd: Any, call: Call, steps: int) -> Any:
    apgd.n_iter, apgd.n_iter_orig, apgd.n_restarts = steps, steps, 1
    return apgd.perturb(call.x, call.y)


def _autoattack_fab_t(call: Call) -> Any:
    attack = _autoattack(call).fab
    attack.targeted, attack.n_iter = True, call.steps(cost=3, rounds=attack.n_target_classes)
    return attack.perturb(call.x, call.y)


def _autoattack_square(call: Call) -> Any:
    attack = _autoattack(call).square
    attack.n_queries, attack.rescale_schedule = call.steps(cost=1), True
    return attack.perturb(call.x, call.y)


_AUTOATTACK = {
    "standard": Adapter(_autoattack_standard, CONVEX, has_radius=True),
    "apgd-ce": Adapter(_autoattack_apgd_ce, CONVEX, has_radius=True),
    "apgd-t": Adapter(_autoattack_apgd_t, CONVEX, has_radius=True),
    "fab-t": Adapter(_autoattack_fab_t, CONVEX),
    "square": Adapter(_autoattack_square, CONVEX, has_radius=True),
}


def _foolbox(call: Call, name: str, *arguments: Any, **options: Any) -> Any:
    attack = getattr(call.library.attacks, name)(*arguments, **options)
    model = call.library.PyTorchModel(call.model, bounds=(0, 1), device=call.x.device)
    return attack.run(model, call.x, call.y, **({} if call.eps is None else {"epsilon": call.eps}))


def _foolbox_fmn(call: Call) -> Any:
    if call.norm == "linf":
        return _foolbox(call, "LInfFMNAttack", steps=call.steps(), max_stepsize=10)
    return _foolbox(call, f"{call.norm.capitalize()}FMNAttack", steps=call.steps())


def _foolbox_cw(call: Call) -> Any:
    return _foolbox(call, "L2CarliniWagnerAttack", 5, call.steps(rounds=5), stepsize=0.1, initial_const=0.1)


def _foolbox_ead(call: Call) -> Any:
    return _foolbox(call, "EADAttack", 5, call.steps(rounds=5), initial_const=0.1, decision_rule="L1")


def _foolbox_pgd(call: Call) -> Any:
    name = "SparseL1DescentAttack" if call.norm == "l1" else f"{call.norm.capitalize()}PGD"
    return _foolbox(call, name, steps=call.steps())


_FOOLBOX = {
    "fmn": Adapter(_foolbox_fmn),
    "ddn": Adapter(lambda call: _foolbox(call, "DDNAttack", steps=call.steps()), L2),
    "deepfool": Adapter(lambda call: _foolbox(call, f"{call.norm.capitalize()}DeepFoolAttack"), DENSE),
    "cw": Adapter(_foolbox_cw, L2),
    "ead": Adapter(_foolbox_ead, L1),
    "pgd": Adapter(_foolbox_pgd, CONVEX, has_radius=True),
}


def _torchattacks(call: Call, name: str, *arguments: Any, **options: Any) -> Any:
    return getattr(call.library, name)(call.model, *arguments, **options)(call.x, call.y)


def _torchattacks_pgd(call: Call) -> Any:
    name = "PGD" if call.norm == "linf" else "PGDL2"
    return _torchattacks(call, name, eps=call.eps, alpha=call.eps / 4, steps=call.steps())


def _torchattacks_apgd(call: Call) -> Any:
    return _torchattacks(call, "APGD", call.norm.capitalize(), call.eps, call.steps())


def _torchattacks_fab(call: Call) -> Any:
    classes, widest = call.model.classes, call.x[0].numel()
    steps = call.steps(classes + 2)
    return _torchattacks(call, "FAB", call.norm.capitalize(), widest, steps, n_classes=classes)


def _torchattacks_ead(call: Call) -> Any:
    options = {"binary_search_steps": 5, "initial_const": 0.1, "beta": 0.01}
    return _torchattacks(call, "EADL1", max_iterations=call.steps(cost=3, rounds=5), **options)


_TORCHATTACKS = {
    "pgd": Adapter(_torchattacks_pgd, DENSE, has_radius=True),
    "apgd": Adapter(_torchattacks_apgd, DENSE, has_radius=True),
    "fab": Adapter(_torchattacks_fab, DENSE),  # it raises in l1
    "deepfool": Adapter(lambda call: _torchattacks(call, "DeepFool"), L2),
    "cw": Adapter(lambda call: _torchattacks(call, "CW", steps=call.steps()), L2),
    "ead": Adapter(_torchattacks_ead, L1),
    "sparsefool": Adapter(lambda call: _torchattacks(call, "SparseFool"), L0 + L1),
}

_INSTALL_ADV_LIB = "pip install tqdm && pip install --no-deps adv-lib"
LIBRARIES = {
    "adv-lib": Library("adv_lib.attacks", _INSTALL_ADV_LIB, _ADV_LIB, unused=("visdom", "torchvision")),
    "foolbox": Library("foolbox", "pip install foolbox", _FOOLBOX, unused=("git", "requests")),
    "torchattacks": Library("torchattacks", "pip install --no-deps torchattacks", _TORCHATTACKS),
    "art": Library("art", "pip install adversarial-robustness-toolbox", _ART),
    "autoattack": Library("pyautoattack", "pip install --no-deps pyautoattack", _AUTOATTACK),
}
