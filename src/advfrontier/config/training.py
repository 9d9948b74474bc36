"""The recipes and methods of training, and their settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from advfrontier.config.quantities import ORDERS, Number, Radii, listed, parse_radii
from advfrontier.config.settings import Flag, SettingGroup, whole
from advfrontier.errors import InputError, unknown_choice


@dataclass(frozen=True)
class TrainingRecipe:
    dense: tuple[int, ...]
    epochs: int
    batch: int
    pgd_steps: int
    pgd_start: float
    """The radius of the random start."""
    blocks: tuple[tuple[int, ...], ...] = ()
    dropout: float = 0.0
    optimiser: str = "adam"
    rate: float = 1e-2


_SMALL = ((16,), (32,))
_DEEP = ((64,) * 2, (128,) * 2, (256,) * 3, (512,) * 5)

RECIPES = {
    "phishing": TrainingRecipe((15,), epochs=40, batch=32, pgd_steps=10, pgd_start=0.05),
    "nsl-kdd": TrainingRecipe((60, 32), epochs=4, batch=128, pgd_steps=10, pgd_start=0.01),
    "unsw-nb15": TrainingRecipe((15,), epochs=40, batch=128, pgd_steps=5, pgd_start=0.01),
    "cic-malmem-2022": TrainingRecipe((32,), epochs=180, batch=64, pgd_steps=10, pgd_start=0.01),
    "mnist": TrainingRecipe((128,), 20, 64, 30, 0.1, _SMALL, dropout=0.4, rate=1e-3),
    "fashion-mnist": TrainingRecipe((512,), 20, 64, 30, 0.1, _SMALL, dropout=0.4, rate=1e-3),
    "cifar-10": TrainingRecipe((512,), 300, 128, 3, 0.03, _DEEP, dropout=0.5, optimiser="sgd", rate=5e-2),
}

USUAL_RADII: dict[str, dict[str, float]] = {
    "mnist": {"linf": 0.3, "l2": 1.5, "l1": 12.0},
    "fashion-mnist": {"linf": 0.1},
    "cifar-10": {"linf": 8 / 255, "l2": 0.5, "l1": 12.0},
}


def recipe_for(dataset: str, epochs: int | None, pgd_steps: int | None) -> TrainingRecipe:
    """None leaves the recipe's own."""
    if (recipe := RECIPES.get(dataset)) is None:
        raise unknown_choice("data set", dataset, RECIPES)
    return replace(recipe, epochs=epochs or recipe.epochs, pgd_steps=pgd_steps or recipe.pgd_steps)


def _number(name: str, least: float = 0, most: float = 1) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValidationError):
            return float(TypeAdapter(Annotated[Number, Field(ge=least, le=most)]).validate_python(text))
        usual = f"--set {name}={getattr(MethodSettings, name):g}"
        raise InputError(f"{name} is {text!r:.60}. Give a number from {least:g} to {most:g}, as in {usual}.")

    return parse


class MethodSettings(SettingGroup):
    """What a method of training reads. All but the first two are given with `--set`."""

    eps: Mapping[str, float] = field(default_factory=dict)
    """The radius in each norm."""
    steps: int = 10
    """Of PGD on each batch."""
    ramp: Annotated[float, _number("ramp")] = 0.0
    """The share of training over which the radius grows from 0."""
    stride: Annotated[float, _number("stride", 0, 2)] = 1.25
    """The size of fast training's one step, in radii."""
    fall: Annotated[float, _number("fall")] = 0.2
    """The fall in accuracy under PGD that counts as a collapse."""
    beta: Annotated[float, _number("beta", 0, 1000)] = 6.0
    """The weight of the divergence from the clean prediction."""
    gamma: Annotated[float, _number("gamma")] = 0.01
    """How far each layer's weights are moved, as a share of their length."""
    kappa: Annotated[float, _number("kappa")] = 0.5
    """The clean loss's final weight."""
    sigma: Annotated[float, _number("sigma", 0, 10)] = 0.25
    """The deviation of the noise."""
    smoothing: Annotated[float, _number("smoothing", 0, 0.5)] = 0.1
    """The share of each target that goes to the other classes."""
    temperature: Annotated[float, _number("temperature", 1, 1000)] = 100.0
    """What the teacher's and the student's logits are divided by."""
    side: Annotated[float, _number("side")] = 0.5
    """Of the black square, as a share of the image's."""
    alpha: Annotated[float, _number("alpha", 0.01, 100)] = 1.0
    """Each partner's share is drawn from Beta(alpha, alpha)."""


class Takes(NamedTuple):
    """What applies to one method."""

    parameters: tuple[str, ...] = ()
    norms: tuple[str, ...] = ()
    has_steps: bool = False
    images_only: bool = False
    defaults: MethodSettings = MethodSettings()


_LINF, _ANY = ("linf",), ("linf", "l2", "l1")
_OAAT = MethodSettings(beta=1.5, gamma=0.005)
TAKES = {
    "plain": Takes(),
    "pgd": Takes(("ramp",), _ANY, has_steps=True),
    "fast": Takes(("stride", "fall"), _LINF),
    "trades": Takes(("beta", "ramp"), _ANY, has_steps=True),
    "awp": Takes(("gamma", "ramp"), _ANY, has_steps=True),
    "oaat": Takes(("beta", "gamma"), _LINF, has_steps=True, images_only=True, defaults=_OAAT),
    "worst-case": Takes(("ramp",), _ANY, has_steps=True),
    "ibp": Takes(("kappa", "ramp"), _LINF, defaults=MethodSettings(ramp=0.5)),
    "gaussian": Takes(("sigma",)),
    "label-smoothing": Takes(("smoothing",)),
    "distillation": Takes(("temperature",)),
    "cutout": Takes(("side",), images_only=True),
    "mixup": Takes(("alpha",)),
    "cutmix": Takes(("alpha",), images_only=True),
}
_DEFAULTS = "; ".join(
    f"{method}: {', '.join(f'{name}={getattr(takes.defaults, name):g}' for name in takes.parameters)}"
    for method, takes in TAKES.items()
    if takes.parameters
)
_SET = Flag("--set", metavar="NAME=VALUE", help=f"The method's parameters. By default, {_DEFAULTS}.")


class Choices(SettingGroup):
    """A method of training, as the user describes it."""

    method: Annotated[str, Flag(help=f"{', '.join(TAKES)}."), str.lower] = "plain"
    norms: Annotated[str | Sequence[str], Flag("--norm")] = ()
    """linf, l2 or l1. By default linf, or all three for worst-case."""
    eps: Radii = None
    """The radius to train at: 8/255, or linf=8/255 for each of several norms. By default the usual one for
    those images."""
    pgd_steps: Annotated[int | None, whole("number of PGD steps", 1)] = None
    """Of the attack on each batch. By default 10, or the recipe's for pgd alone."""
    parameters: Annotated[Mapping[str, float] | Sequence[str], _SET] = ()

    def __post_init__(self) -> None:
        if self.method not in TAKES:
            raise unknown_choice("method", self.method, TAKES)
        for flag, given, need in (
            ("--norm", self.norms, "norms"),
            ("--eps", listed(self.eps), "norms"),
            ("--pgd-steps", self.pgd_steps, "has_steps"),
            ("--set", self.parameters, "parameters"),
        ):
            if given and not getattr(TAKES[self.method], need):
                owners = ", ".join(name for name, takes in TAKES.items() if getattr(takes, need))
                raise InputError(f"{flag} does not apply to --method {self.method}. It is for {owners}.")

    def settings(self, dataset: str, shape: tuple[int, ...]) -> dict[str, Any]:
        """All that the method needs, with defaults filled in. The recipes' own PGD needs nothing."""
        takes = TAKES[self.method]
        if takes.images_only and len(shape) == 1:
            raise InputError(f"{self.method} is for images, and {dataset} is a table. Give another --method.")
        if self.method == "pgd" and not (self.norms or listed(self.eps) or self.parameters):
            return {}
        settings: dict[str, Any] = {"eps": self._radii(dataset, math.prod(shape))} if takes.norms else {}
        if takes.has_steps:
            settings["steps"] = self.pgd_steps or takes.defaults.steps
        return settings | self._parameters()

    def _norms(self) -> list[str]:
        takes, takes_several = TAKES[self.method], self.method == "worst-case"
        named = [radius.norm for radius in parse_radii(self.eps, ()) if radius.norm]
        usual = takes.norms if takes_several else _LINF
        norms = {name.strip().lower() for name in listed(self.norms) or named or usual}
        if others := norms - set(takes.norms):
            offered = " or ".join(takes.norms)
            raise InputError(f"{self.method} cannot train in {min(others)!r}. Use {offered}.")
        if takes_several and len(norms) == 1:
            raise InputError(f"{self.method} needs several norms. Repeat --norm, or use --method pgd.")
        if not takes_several and len(norms) > 1:
            raise InputError(f"{self.method} trains in one norm. Give one, or use --method worst-case.")
        return [norm for norm in takes.norms if norm in norms]

    def _radii(self, dataset: str, features: int) -> dict[str, float]:
        norms, given = self._norms(), dict[str, float]()
        for radius in parse_radii(self.eps, norms):
            if radius.norm is None and len(norms) > 1:
                raise InputError(f"Say which norm eps {radius.text} is for, as in --eps l2={radius.text}.")
            if (norm := radius.norm or norms[0]) in given:
                raise InputError(f"There are two radii for {norm}. Give one --eps for each norm.")
            if too_wide := radius.too_wide(norm, features ** (1 / ORDERS[norm])):
                raise InputError(f"{too_wide} Give a smaller one.")
            if not radius.value:
                raise InputError("eps is 0. Give a radius above 0, or use --method plain.")
            given[norm] = radius.value
        known = USUAL_RADII.get(dataset, {}) | given
        if missing := [norm for norm in norms if norm not in known]:
            raise InputError(
                f"{dataset} has no usual radius in {missing[0]}. Add --eps {missing[0]}=R, for features "
                "that run from 0 to 1."
            )
        return {norm: known[norm] for norm in norms}

    def _parameters(self) -> dict[str, float]:
        takes, stated, texts = TAKES[self.method], self.parameters, dict[str, str]()
        pairs = [f"{key}={stated[key]}" for key in stated] if isinstance(stated, Mapping) else listed(stated)
        for pair in pairs:
            name, _, number = (part.strip() for part in pair.lower().partition("="))
            if name not in takes.parameters:
                raise unknown_choice(f"parameter of {self.method}", name, takes.parameters)
            if name in texts:
                raise InputError(f"{name} is set twice. Give it once.")
            texts[name] = number
        given = MethodSettings.of(texts)
        return {name: getattr(given if name in texts else takes.defaults, name) for name in takes.parameters}
