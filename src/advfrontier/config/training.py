"""The recipes and methods of training, and their settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from advfrontier.config.quantities import ORDERS, Number, Radii, listed, parse_radii
from advfrontier.config.settings import Flag, SettingGroup, whole
from advfrontier.errors import InputError, unknown_choice


@dataclass(frozen=True)
class Recipe:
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
    "phishing": Recipe((15,), epochs=40, batch=32, pgd_steps=10, pgd_start=0.05),
    "nsl-kdd": Recipe((60, 32), epochs=4, batch=128, pgd_steps=10, pgd_start=0.01),
    "unsw-nb15": Recipe((15,), epochs=40, batch=128, pgd_steps=5, pgd_start=0.01),
    "cic-malmem-2022": Recipe((32,), epochs=180, batch=64, pgd_steps=10, pgd_start=0.01),
    "mnist": Recipe((128,), 20, 64, 30, 0.1, _SMALL, dropout=0.4, rate=1e-3),
    "fashion-mnist": Recipe((512,), 20, 64, 30, 0.1, _SMALL, dropout=0.4, rate=1e-3),
    "cifar-10": Recipe((512,), 300, 128, 3, 0.03, _DEEP, dropout=0.5, optimiser="sgd", rate=5e-2),
}

USUAL_RADII: dict[str, dict[str, float]] = {
    "mnist": {"linf": 0.3, "l2": 1.5, "l1": 12.0},
    "fashion-mnist": {"linf": 0.1},
    "cifar-10": {"linf": 8 / 255, "l2": 0.5, "l1": 12.0},
}


def recipe_named(name: str) -> Recipe:
    if name not in RECIPES:
        raise unknown_choice("data set", name, RECIPES)
    return RECIPES[name]


_STEPS = 10
_LINF, _ANY = ("linf",), ("linf", "l2", "l1")


class Parameter(NamedTuple):
    default: float
    least: float = 0
    most: float = 1


@dataclass(frozen=True)
class Takes:
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    norms: tuple[str, ...] = ()
    has_steps: bool = False
    several_norms: bool = False
    images_only: bool = False


_RAMP, _ALPHA = {"ramp": Parameter(0)}, {"alpha": Parameter(1, 0.01, 100)}
TAKES = {
    "plain": Takes(),
    "pgd": Takes(_RAMP, _ANY, has_steps=True),
    "fast": Takes({"stride": Parameter(1.25, 0, 2), "fall": Parameter(0.2)}, _LINF),
    "trades": Takes({"beta": Parameter(6, 0, 1000)} | _RAMP, _ANY, has_steps=True),
    "awp": Takes({"gamma": Parameter(0.01)} | _RAMP, _ANY, has_steps=True),
    "oaat": Takes(
        {"beta": Parameter(1.5, 0, 1000), "gamma": Parameter(0.005)}, _LINF, has_steps=True, images_only=True
    ),
    "worst-case": Takes(_RAMP, _ANY, has_steps=True, several_norms=True),
    "ibp": Takes({"kappa": Parameter(0.5), "ramp": Parameter(0.5)}, _LINF),
    "gaussian": Takes({"sigma": Parameter(0.25, 0, 10)}),
    "label-smoothing": Takes({"smoothing": Parameter(0.1, 0, 0.5)}),
    "distillation": Takes({"temperature": Parameter(100, 1, 1000)}),
    "cutout": Takes({"side": Parameter(0.5)}, images_only=True),
    "mixup": Takes(_ALPHA),
    "cutmix": Takes(_ALPHA, images_only=True),
}


_DEFAULTS = "; ".join(
    f"{method}: {', '.join(f'{name}={one.default:g}' for name, one in takes.parameters.items())}"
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
            settings["steps"] = self.pgd_steps or _STEPS
        return settings | self._parameters()

    def _norms(self) -> list[str]:
        takes = TAKES[self.method]
        named = [radius.norm for radius in parse_radii(self.eps, ()) if radius.norm]
        usual = takes.norms if takes.several_norms else _LINF
        norms = {name.strip().lower() for name in listed(self.norms) or named or usual}
        if others := norms - set(takes.norms):
            raise InputError(
                f"{self.method} cannot train in {min(others)!r}. Use {' or '.join(takes.norms)}."
            )
        if takes.several_norms and len(norms) == 1:
            raise InputError(f"{self.method} needs several norms. Repeat --norm, or use --method pgd.")
        if not takes.several_norms and len(norms) > 1:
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
        offered, given = TAKES[self.method].parameters, dict[str, float]()
        stated = self.parameters
        for text in (
            [f"{key}={stated[key]}" for key in stated] if isinstance(stated, Mapping) else listed(stated)
        ):
            name, _, number = (part.strip() for part in text.lower().partition("="))
            if name not in offered:
                raise unknown_choice(f"parameter of {self.method}", name, offered)
            if name in given:
                raise InputError(f"{name} is set twice. Give it once.")
            default, least, most = offered[name]
            try:
                given[name] = TypeAdapter(Number).validate_python(number)
            except ValidationError:
                given[name] = math.nan
            if not least <= given[name] <= most:
                raise InputError(
                    f"{name} is {number!r:.60}. Give a number from {least:g} to {most:g}, as in "
                    f"--set {name}={default:g}."
                )
        return {name: given.get(name, float(parameter.default)) for name, parameter in offered.items()}
