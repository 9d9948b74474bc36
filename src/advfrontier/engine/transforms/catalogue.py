"""From a threat's name and budget to its family, if the data suits it."""

from advfrontier.config import threats as plans
from advfrontier.engine.problem import Problem
from advfrontier.engine.transforms import colour
from advfrontier.engine.transforms.canvas import Canvas
from advfrontier.engine.transforms.composite import Composite
from advfrontier.engine.transforms.family import Family
from advfrontier.engine.transforms.geometry import Flow, Spatial
from advfrontier.engine.transforms.patch import Patch
from advfrontier.engine.transforms.universal import Universal
from advfrontier.errors import InputError, unknown_choice


def check(problem: Problem, name: str, spec: plans.TransformSpec) -> None:
    """Raise `InputError` if the threat does not suit the data."""
    family_of(problem, name, spec)


def family_of(problem: Problem, name: str, spec: plans.TransformSpec) -> Family:
    if name not in plans.TransformThreats.model_fields:
        raise unknown_choice("threat", name, plans.TransformThreats.model_fields)
    if name == "universal" and isinstance(spec, plans.UniversalSpec):
        return Universal(problem, spec)
    canvas = Canvas(problem, name)
    match name, spec:
        case "spatial", plans.SpatialSpec():
            _check_fits(canvas, f"A shift of {spec.pixels:g} pixels", spec.pixels + 1)
            return Spatial(canvas, spec)
        case "flow", plans.FlowSpec():
            return Flow(canvas, spec)
        case "hue", plans.HueSpec():
            _check_channels(canvas, name, 3)
            return colour.Adjustment(canvas, colour.hue, spec.degrees, "degrees")
        case "saturation", plans.FactorSpec():
            _check_channels(canvas, name, 3)
            return colour.Adjustment(canvas, colour.saturation, spec.change, "change of the factor")
        case "brightness", plans.BrightnessSpec():
            return colour.Adjustment(canvas, colour.brightness, spec.change, "share of the range")
        case "contrast", plans.FactorSpec():
            return colour.Adjustment(canvas, colour.contrast, spec.change, "change of the factor")
        case "recolour", plans.RecolourSpec():
            _check_channels(canvas, name, 1, 3)
            return colour.Recolour(canvas, spec)
        case "composite", plans.CompositeSpec():
            if spec.hue or spec.saturation:
                _check_channels(canvas, name, 3, fix="Give it hue: 0 and saturation: 0.")
            return Composite(canvas, spec)
        case "patch", plans.PatchSpec():
            _check_fits(canvas, f"A patch of {spec.pixels} pixels a side", spec.pixels)
            return Patch(canvas, spec)
    raise InputError(f"A {type(spec).__name__} is no budget for {name}. Take it from TransformThreats.")


def _check_channels(canvas: Canvas, name: str, *allowed: int, fix: str = "") -> None:
    if canvas.channels not in allowed:
        wanted = "grey or RGB" if 1 in allowed else "RGB"
        has = "are grey" if canvas.channels == 1 else f"have {canvas.channels} channels"
        raise InputError(f"{name} needs {wanted} images, but these {has}. {fix or f'Leave {name} out.'}")


def _check_fits(canvas: Canvas, what: str, side: float) -> None:
    if side > min(canvas.height, canvas.width):
        raise InputError(
            f"{what} is too much for images of {canvas.height} by {canvas.width}. Give fewer pixels."
        )
