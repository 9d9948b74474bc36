"""A transformers model for speech or text, from `hf:NAME` or a folder. No code of its own is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from advfrontier.config.problem import Options
from advfrontier.errors import InputError, needed, refusing
from advfrontier.models.loaders.torch_files import without_pickle
from advfrontier.models.model import random_state_kept

_FOR_TRAINING_ONLY = ("masked_spec_embed",)


@contextmanager
def loading(source: str, kind: str) -> Iterator[tuple[Any, str]]:
    """Yields the library and the name to give it. Whatever fails inside is the user's to mend."""
    folder = Path(source).expanduser()
    if not source.startswith("hf:") and not (folder / "config.json").is_file():
        raise InputError(
            f"{source} is not a folder with a config.json. Give hf:NAME, or a folder from save_pretrained."
        )
    transformers = needed("transformers", f"Loading {kind}")
    fix = "Check the name, and that the hub or its cache can be reached."
    with (
        refusing(f"transformers cannot load {source} as {kind}", fix),
        without_pickle(Options()),
        random_state_kept(),
    ):
        yield transformers, source.removeprefix("hf:") if source.startswith("hf:") else str(folder)


def trained(auto_class: Any, name: str) -> Any:
    """In float32, and frozen. A head that transformers would fill in at random is refused."""
    network, report = auto_class.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith(_FOR_TRAINING_ONLY)):
        raise InputError(f"{name} has no weights for {', '.join(missing[:3])}. Name a trained model.")
    return network.float().eval().requires_grad_(False)
