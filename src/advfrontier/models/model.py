"""A user's model, whatever it was loaded from, on its device."""

import hashlib
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from advfrontier.data.categories import Fitted, TrainedCategories
from advfrontier.data.samples import Samples
from advfrontier.errors import InputError

if TYPE_CHECKING:
    from advfrontier.models.trees.cells import TreeModel


def device_named(name: object) -> torch.device | None:
    """With its index, as the tensors on it will give it."""
    if name is None:
        return None
    if not (match := re.fullmatch(r"cpu|mps(?::0)?|cuda(?::([0-9]{1,3}))?", str(name))):
        raise InputError(
            f"The device is {name!r}. Give cpu, cuda, mps, or cuda:N for the GPU of that number."
        )
    if match[0] == "cpu":
        return torch.device("cpu")
    if match[0].startswith("mps"):
        if not torch.backends.mps.is_available():
            raise InputError("The device is mps, but torch sees no MPS device. Leave out --device.")
        return torch.device("mps", 0)
    if not torch.cuda.is_available():
        fix = "Check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "Install its CUDA build"
        raise InputError(f"The device is {name}, but torch sees no GPU. {fix}, or leave out --device.")
    index = torch.cuda.current_device() if match[1] is None else int(match[1])
    if index >= (count := torch.cuda.device_count()):
        raise InputError(f"There is no device {name}. The last that torch sees is cuda:{count - 1}.")
    return torch.device("cuda", index)


@contextmanager
def exact_float32() -> Iterator[None]:
    """By default cuDNN convolves float32 with 10 bits of mantissa, and may sum in any order.

    A point that was found so need not fool the model anywhere else, and a resumed run would differ.
    """
    cudnn: Any = torch.backends.cudnn
    wanted: list[tuple[object, str, object]] = [(cudnn, "benchmark", False), (cudnn, "deterministic", True)]
    with suppress(RuntimeError):  # torch refuses to read its older switch while the newer ones disagree
        if cudnn.allow_tf32:
            wanted.append((cudnn, "allow_tf32", False))
    wanted += [(layers, "fp32_precision", "ieee") for layers in (cudnn.conv, cudnn.rnn)]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
    try:
        for setting in wanted:
            setattr(*setting)
        yield
    finally:
        for setting in before:
            setattr(*setting)


class JoinOnDevice(TorchFunctionMode):
    """A tensor on the host that meets one on an accelerator is sent there."""

    def run(self, forward: Callable[[Tensor], Any], batch: Tensor) -> Any:
        with self:
            return forward(batch)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        away = [tensor.device for tensor in tensors if not tensor.is_cpu]
        if 0 < len(away) < len(tensors):
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(away[0]), (args, kwargs))
        return func(*args, **kwargs)


Forward = Callable[[Tensor], Any]
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TableUse:
    """What an estimator will be given, and what is asked of it."""

    samples: Samples
    points: Tensor
    """On the data and off it, in the data's precision."""
    class_places: Mapping[str, int] = field(default_factory=dict)
    abstains: bool = False
    """By probability."""
    has_threshold: bool = False
    wants_labels: bool = False
    dtypes: Mapping[int, str] = field(default_factory=dict)
    """Of the features that it does not get as floats."""


@dataclass(frozen=True)
class Model:
    name: str
    digest: str
    """Of its file, or of its weights. Earlier releases knew it by this alone."""
    forward: Forward
    """Differentiable. The search runs on this."""
    original: Forward
    """The model exactly as the user gave it. It alone decides what is misclassified."""
    device: torch.device = _CPU
    dtype: torch.dtype = torch.float32
    gradients: bool = True
    """False if it is of a kind that has none."""
    approximation: Forward | None = None
    """A differentiable function whose decisions are nearly the model's, as is an int8 graph's float variant.

    It takes the model's inputs and returns scores for the same classes, on any scale.
    """
    check_inputs: Callable[[Tensor], None] | None = None
    """Raises `InputError` for a batch, as the model would get it, that is plainly in the wrong units."""
    is_plain_function: bool = False
    takes_sparse: bool = False
    """If so, it may take an exact zero for a missing value."""
    input_shape: tuple[int | None, ...] | None = None
    """Of one sample, if the model declares it."""
    class_names: tuple[str, ...] = ()
    crop: Callable[[Any], Any] | None = None
    """Its own way from a Pillow image to uint8 with the channels first."""
    crops_arrays: bool = False
    """Whether arrays of another size than its crop's are served through that too."""
    precision: torch.dtype | None = None
    """What it computes in, if it casts its input itself."""
    preprocessing: tuple[str, ...] = ()
    contents: object = None
    """The user's objects, by all of which it is known. None if its `digest` leaves nothing out."""
    facts: tuple[str, ...] = ()
    """What a reader should know of how it was loaded."""
    warnings: tuple[str, ...] = ()
    """Why loading left it with a weaker search than its kind should have."""
    for_table: Callable[["Model", TableUse], "Model"] | None = None
    """Adapts an estimator to the data's columns, and checks it against its own `predict`."""
    read_trees: Callable[[Any], "TreeModel | None"] | None = None
    """From a batch, as an array, to the model's trees. None if it has none."""
    categories: TrainedCategories | None = None
    fitted: Fitted = field(default_factory=Fitted)
    weights: int = 0
    """How many can be seen."""


def columns_of(model: Model) -> Fitted:
    """All that it shows of a table's columns. A network's width is that of its first linear layer."""
    layers: Iterable[Any] = owner.modules() if (owner := _owner(model.original)) is not None else ()
    width = next((layer.in_features for layer in layers if hasattr(layer, "in_features")), None)
    declared = model.input_shape[0] if model.input_shape and len(model.input_shape) == 1 else None
    return replace(model.fitted, categories=model.categories, width=model.fitted.width or declared or width)


def _owner(forward: Forward) -> nn.Module | None:
    owner = forward if isinstance(forward, nn.Module) else getattr(forward, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def digest_of(module: nn.Module, weights: Iterable[Any]) -> str:
    """Of its layers' names and kinds, and then of these buffers of bytes."""
    digest = hashlib.sha256()
    for name, part in module.named_modules():
        digest.update(f"{name}:{type(part).__name__};".encode())
    for piece in weights:
        digest.update(piece)
    return digest.hexdigest()


def _weight_bytes(module: nn.Module) -> Iterator[Any]:
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        yield f"{name}:{tensor.dtype}:{tuple(tensor.shape)};".encode()
        yield tensor.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def from_callable(forward: object, device: torch.device | None = None) -> Model:
    """Wrap a torch module or a plain function. `device` serves where the model has no tensors to ask."""
    if not callable(forward) or isinstance(forward, type):
        raise InputError(
            f"The model is of type {type(forward).__name__}, which does not map inputs to scores. "
            "Give an instance of torch.nn.Module, or a function from a batch to its logits."
        )
    state = forward.state_dict().values() if isinstance(forward, nn.Module) else ()
    if any(weight.is_inference() for weight in state if isinstance(weight, Tensor)):
        forward = deepcopy(forward)  # weights made in inference mode cannot be kept for a backward pass
    module = _owner(forward) or nn.Module()
    tensors = [one for one in chain(module.parameters(), module.buffers()) if one.is_floating_point()]
    device, dtype = (tensors[0].device, tensors[0].dtype) if tensors else (device or _CPU, torch.float32)
    digest, is_plain = digest_of(module, _weight_bytes(module)), _owner(forward) is None
    model = Model(name_of(forward), digest, forward, forward, device, dtype, is_plain_function=is_plain)
    return replace(model, contents=forward, weights=sum(map(Tensor.numel, tensors)))


def moved(model: Model, device: torch.device | None) -> Model:
    """Moves the module itself, so it is only for one that we have built."""
    if device is None or not model.gradients or (module := _owner(model.forward)) is None:
        return model
    module.to(device)
    return replace(model, device=device)


@contextmanager
def random_state_kept(accelerators: Sequence[torch.device] = ()) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    of_mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    try:
        with torch.random.fork_rng(list(accelerators)):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if of_mps is not None:
            torch.mps.set_rng_state(of_mps)


def seed_models(seed: int) -> None:
    """Seed the generators that a random model is likely to use. Call it inside `evaluation_mode`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


@contextmanager
def evaluation_mode(model: Model) -> Iterator[None]:
    """Set the model and torch up for a search, and put everything back afterwards."""
    accelerators = [model.device] if model.device.type == "cuda" else []
    with (
        differentiating(),
        torch.autocast(model.device.type, enabled=False),
        random_state_kept(accelerators),
        torch.cuda.device(model.device) if accelerators else nullcontext(),  # the one that gets seeded
        exact_float32() if accelerators else nullcontext(),
        in_evaluation_mode(model.original),
    ):
        yield


@contextmanager
def differentiating() -> Iterator[None]:
    """Gradients are on and new tensors are float32, whatever the caller has set."""
    default_dtype = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float32)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(default_dtype)


def input_gradient(outputs: Tensor, inputs: Tensor, derivative: Tensor, keeps_graph: bool = False) -> Tensor:
    """`torch.autograd.grad` without its check of the shapes, which takes half a second to import SymPy."""
    if has_torch_function((outputs, inputs)):
        return torch.autograd.grad(outputs, inputs, derivative, retain_graph=keeps_graph)[0]
    settings = {"allow_unreachable": False, "accumulate_grad": False}
    return _engine_run_backward((outputs,), (derivative,), keeps_graph, False, (inputs,), **settings)[0]


@contextmanager
def in_evaluation_mode(forward: Forward) -> Iterator[None]:
    """For a module or one of its methods."""
    module = _owner(forward)
    parts = module.modules() if module is not None else ()
    modes = [(part, part.training) for part in parts if hasattr(part, "training")]  # frozen scripts have none
    with ExitStack() as undo:
        undo.callback(_set_modes, modes)
        _set_modes([(part, False) for part, _ in modes])
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        if any(isinstance(part, nn.RNNBase) for part, _ in modes):
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Parents come first, since `train` also sets their children. A module may override it to do more."""
    for part, training in modes:
        if part.training != training:
            with suppress(NotImplementedError):  # exported programs refuse
                part.train(training)
            part.training = training


def grouped(batch: Tensor, size: int) -> Tensor:
    padding = batch[-1:].detach().expand(-len(batch) % size, *batch.shape[1:])
    return torch.cat([batch, padding]).view(-1, size, *batch.shape[1:])


@dataclass(frozen=True)
class InGroups:
    """For a model of one batch size. Groups of 1 serve one whose answers depend on the rest of the batch."""

    forward: Forward
    size: int

    def __call__(self, batch: Tensor) -> Any:
        outputs = [self.forward(group) for group in grouped(batch, self.size)]
        return tree_map(lambda *parts: torch.cat(parts)[: len(batch)], *outputs)
