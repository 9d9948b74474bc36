"""From what the user gave as data to `Samples`."""

import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.config.problem import Options
from advfrontier.config.quantities import whole_number
from advfrontier.data import arrays, media, table_files, tables
from advfrontier.data.categories import Fitted, with_dtypes
from advfrontier.data.datasets import Items, Spool, pair_in
from advfrontier.data.drawing import Rows
from advfrontier.data.media import Crop
from advfrontier.data.pass_through import PassThrough
from advfrontier.data.pixels import in_other_channels, with_meaning_of_bytes
from advfrontier.data.row_names import feature_columns, numbering_fact
from advfrontier.data.samples import Drawn, Samples, SparseRows, of_run, paired, sampled
from advfrontier.data.schema import Schema, schema_of
from advfrontier.data.streams import FileRows, as_array, check_sample_shape, spooled
from advfrontier.errors import InputError, first_few, needed, refusing
from advfrontier.runs.run import Run

_WHAT_TO_GIVE = "Give .npz, .npy, safetensors, .pt, HDF5, IDX, a table, or a folder of images or WAV files."


@contextmanager
def open_samples(
    data: object,
    limit: int | None,
    options: Options,
    crop: Crop | None = None,
    grey: bool | None = None,
    fitted: Fitted | None = None,
) -> Iterator[Samples]:
    """A fair sample of `limit` rows of any data. `crop` and `grey` are what the model asks of images."""
    if options.size is not None:
        check_sample_shape([whole_number(options.size, "size", 1)])
    schema = schema_of(options)
    with ExitStack() as stack:
        opener = _Opener(limit, options, schema or Schema(), crop, grey, stack, fitted or Fitted())
        samples = opener.open(data)
        samples = replace(samples, facts=(*samples.facts, *opener.facts))
        if isinstance(data, Run):  # it stored uint8 only where that meant 0..1
            yield replace(samples, schema=schema)
        elif (schema is None or schema.is_mask) and _is_unit(options.bounds):
            yield with_meaning_of_bytes(
                replace(samples, schema=schema), options.bounds is not None or options.eight_bit
            ).with_flags()
        else:
            yield replace(samples, schema=schema, bytes_are_shares=False).with_flags()


def _is_unit(bounds: Any) -> bool:
    sides = bounds.split(",") if isinstance(bounds, str) else bounds
    try:
        return bounds is None or [float(side) for side in sides] == [0, 1]
    except (TypeError, ValueError):
        return False


def device_of(data: object) -> torch.device | None:
    first = data[0] if isinstance(data, tuple | list) and data else data
    return first.device if isinstance(first, torch.Tensor) else None


@dataclass(frozen=True)
class _Opener:
    limit: int | None
    options: Options
    schema: Schema
    crop: Crop | None
    grey: bool | None
    stack: ExitStack
    fitted: Fitted
    facts: list[str] = field(default_factory=list)

    def open(self, data: Any) -> Samples:
        if isinstance(data, str | os.PathLike):
            return self._path(Path(data).expanduser())
        if isinstance(data, Run):
            return of_run(data, self.limit)
        if isinstance(data, tuple) and len(data) > 2 and len({getattr(one, "ndim", 0) for one in data}) > 1:
            data = pair_in(data, self.options.label)
        is_pair = isinstance(data, tuple | list) and len(data) == 2 and not all(map(_is_item, data))
        x, y = data if is_pair else (data, None)
        y = None if y is None else as_array(y, "labels y")
        if hasattr(x, "iloc"):
            return self._table(table_files.table_of(x, self.options, self.schema), y)
        if hasattr(x, "tocsr"):
            return self._sparse(x, y)
        if is_pair or isinstance(x, np.ndarray | torch.Tensor):
            return self._paired(x if isinstance(x, torch.Tensor) else as_array(x, "inputs x"), y)
        if isinstance(x, dict) or not (isinstance(x, Iterable) or hasattr(x, "__getitem__")):
            fix = "Give a pair (x, y) of arrays or tensors, a data set, a loader, or a file."
            raise InputError(f"The data is of type {type(data).__name__}. {fix}")
        return self._stream(x)

    @property
    def _has_labels_file(self) -> bool:
        return self.options.labels is not None and not self.options.own_labels

    def _path(self, path: Path) -> Samples:
        suffix = path.suffix.lower()
        if path.is_dir():
            is_saved_dataset = any((path / name).is_file() for name in ("state.json", "dataset_dict.json"))
            return self._saved_dataset(path) if is_saved_dataset else self._folder(path)
        if not path.is_file():
            raise InputError(f"The data file {path} does not exist. Check the path. {_WHAT_TO_GIVE}")
        if table_files.is_table(path):
            return self._table(table_files.read_table(path, self.options, self.schema), None)
        if suffix in arrays.NAMED:
            return self._named_arrays(path)
        if suffix == ".npy" or arrays.is_idx(path):
            beside = arrays.idx_labels_beside(path) if not self._has_labels_file else None
            return self._paired(arrays.open_array(path), self._labels_in(beside) if beside else None)
        if zipfile.is_zipfile(path) and suffix != ".zip":
            return self._named_arrays(path)
        raise InputError(f"{path} is not a kind of data file that can be read. {_WHAT_TO_GIVE}")

    def _named_arrays(self, path: Path) -> Samples:
        opened = arrays.NAMED.get(path.suffix.lower(), arrays.open_npz)(path)
        named = self.stack.enter_context(opened)
        if {"format", "shape", "data"} <= named.shapes.keys() and not named.shapes["format"]:
            return self._sparse(arrays.read_sparse(path), None)
        x, y = arrays.names_of_data(named.shapes, self.options.label, path)
        if y is None and self.options.labels is None:
            fix = "Name the labels' array with --label, or a file of them with --labels."
            raise InputError(
                f"{path} has no labels for {x}; it has {', '.join(list(named.shapes)[:10])}. {fix}"
            )
        labels = self._labels_or(
            None if y is None or self._has_labels_file else named.labels(y), named.shapes[x]
        )
        inputs = named.inputs(x)
        if callable(inputs):
            samples = self._read(inputs, named.shapes[x][0], labels)
        else:
            samples = self._labelled(paired(inputs, labels, self.limit))
        if x == "x" and y in ("y", None) and len(named.shapes) <= 3:
            return samples
        of_labels = "" if y is None or self._has_labels_file else f", and the labels {y}"
        return replace(samples, facts=(*samples.facts, f"The inputs are the array {x}{of_labels}."))

    def _sparse(self, x: Any, y: NDArray[Any] | None) -> Samples:
        rows = SparseRows(x.tocsr())
        return self._paired(rows, y).as_sparse(rows.with_stored_zeros())

    def _paired(self, x: Any, y: NDArray[Any] | None) -> Samples:
        return self._labelled(paired(x, self._labels_or(y, x.shape), self.limit))

    def _read(self, read: Callable[[Rows | range], Any], total: int, y: NDArray[Any] | None) -> Samples:
        """Of inputs that are read only once they have been chosen."""
        samples = sampled(lambda rows: (read(rows), None if y is None else y[rows]), total, self.limit, y)
        return self._labelled(samples)

    def _labels_or(self, own: NDArray[Any] | None, shape: Sequence[int | None]) -> NDArray[Any] | None:
        """`shape` is that of the inputs, as far as it is known."""
        if not self._has_labels_file:
            return own
        return self._labels_in(Path(str(self.options.labels)).expanduser(), shape[0] if shape else None)

    def _labelled(self, samples: Samples) -> Samples:
        """Where the model's labels are to serve, the data's own have served only to choose the samples."""
        if self.options.own_labels:
            return replace(samples, labels=None)
        if samples.labels is None:
            raise InputError(
                "The data has no labels. Name a table's column with --label, or a file with --labels. With "
                "--labels model, the model's own predictions serve, and the result is stability."
            )
        return samples

    def _labels_in(self, path: Path, total: int | None = None) -> NDArray[Any]:
        if not path.is_file():
            raise InputError(f"The labels file {path} does not exist. Check the path.")
        if not table_files.is_table(path):
            return arrays.read_array(path)
        table = table_files.read_table(path, replace(self.options, drop=()), Schema(), [self.schema.label])
        named = partial(tables.label_column, table, self.options, self.schema)
        labels, fact = tables.labels_of_file(table, named, total)
        self.facts.extend([fact] if fact else [])
        return labels

    def _table(self, table: table_files.Table, y: NDArray[Any] | None) -> Samples:
        names = list(table.columns)
        label = tables.label_column(table, self.options, self.schema) if y is None else None
        if label is None and y is None and self.options.labels is None:
            listed = ", ".join(names if len(names) < 9 else [*names[:4], "...", *names[-4:]])
            raise InputError(f"The table has the columns {listed}. Name that of the labels with --label.")
        dropped = {label, *table_files.resolved([*self.schema.drop, *self.options.drop], names)}
        names = [name for name in names if name not in dropped]
        width_of = partial(tables.width_of, table, self.schema)
        dtypes = dict(table.frame_at(np.arange(0)).dtypes) if table.frame_at and table.lines is None else {}
        categories = self.fitted.categories and with_dtypes(self.fitted.categories, dtypes)
        fitted = replace(self.fitted, categories=categories)
        kept, numbering = feature_columns(table, names, self.schema, fitted, width_of)
        passing = PassThrough.of(table, kept, self.schema, fitted, numbering)
        taken = [name for name in kept if name not in passing.unused]
        passing, x, columns, own = passing.read(table, taken, self.schema, fitted)
        heeded = passing.heeded(fitted)
        self.facts.extend(
            numbering_fact(name) for name in numbering if name in heeded or name not in passing.frozen
        )
        if ignored := [name for name in passing.frozen if name not in heeded]:
            self.facts.append(f"The model drops {first_few(ignored)}, which were passed on unchanged.")
        if label is not None and not self._has_labels_file:
            y = tables.labels_in(table, label, required=not self.options.own_labels)
        done = {
            "left out as an index, an id or empty:": sorted({*names} - {*kept}, key=names.index),
            "left out, since the model does not take them:": list(passing.unused),
            "passed through unchanged:": [
                name for name in taken if name in {*passing.frozen, *passing.verbatim}
            ],
            "one-hot categories for": list(columns.categories),
        }
        steps = (*table.steps, *(f"{step} {', '.join(which)}" for step, which in done.items() if which))
        samples = replace(self._paired(x, y), columns=columns, steps=steps, dtypes=dtypes, own=own)
        samples = replace(samples, verbatim=passing.verbatim, frozen=passing.frozen, heeded=heeded)
        return samples.with_own_verbatim()

    def _folder(self, folder: Path) -> Samples:
        files, labels, facts = media.files_and_labels(folder, self.options)
        size, grey, decoder = self.options.size, self.grey, media.Decoder(self.crop, self.options.size)
        are_waves = all(file.suffix.lower() in (".wav", ".wave") for file in files)
        if labels is None and are_waves:  # the model will choose the rows, so all must come in one shape
            size = size or media.longest_of(files)
        elif labels is None and grey is None:
            grey = media.are_grey(files)

        def read(rows: Rows | range) -> FileRows:
            chosen = [files[row] for row in rows]
            if are_waves:
                return spooled(media.recordings_in(chosen, size), len(rows))
            return spooled(
                decoder.images_in(chosen, media.are_grey(chosen) if grey is None else grey), len(rows)
            )

        samples = self._read(read, len(files), labels)
        samples = replace(samples, facts=(*samples.facts, *facts))
        if are_waves:
            step = f"recordings in -1..1, cut or padded to {samples.shape[-1]:,} values"
            return replace(samples, bounds=(-1.0, 1.0), steps=(step,))
        if labels is not None and "10" in labels and (folder / "10").is_dir():
            fact = "Folder names were read as class indices. torchvision's ImageFolder sorts them as text."
            samples = replace(samples, facts=(*samples.facts, fact))
        return self._as_pictures(samples, decoder)

    def _as_pictures(self, samples: Samples, decoder: media.Decoder) -> Samples:
        how = "resized and cropped" if self.options.size else "read"
        if self.crop:
            how = "resized and cropped in the model's own way"
        step = f"images {how} to {samples.shape}, at which distances are measured"
        return replace(
            samples, are_pictures=True, steps=(step,), facts=(*samples.facts, *sorted(decoder.facts))
        )

    def _stream(self, data: Any) -> Samples:
        decoder = media.Decoder(self.crop, self.options.size)
        items = Items(data, self.options.label, lambda image: decoder.pixels_of(image, bool(self.grey)))
        total = items.length()
        given = self._labels_or(None, [total])
        samples = self._streamed(items, given) if total is None else self._indexed(items, total, given)
        samples = self._labelled(samples)
        if not decoder.modes:
            return samples
        samples = self._as_pictures(samples, decoder)
        return in_other_channels(samples) if self.grey is None and decoder.saw_only_grey else samples

    def _indexed(self, items: Items, total: int, given: NDArray[Any] | None) -> Samples:
        def read(rows: Rows | range) -> Spool:
            x, y = items.at(rows)
            return x, y if given is None else given[rows]

        is_cut = self.limit is not None and self.limit < total
        listed = items.listed_labels() if given is None and is_cut else given
        return sampled(read, total, self.limit, listed, items.labels_at)

    def _streamed(self, items: Items, given: NDArray[Any] | None) -> Samples:
        (x, y), is_whole = items.streamed(self.limit, given)
        if given is not None:
            y = self._labels_or(None, x.shape) if is_whole else given[: len(x)]
        if items.is_shuffled:
            x, y = x.first(self.limit), None if y is None else y[: self.limit]
        # Unlike an array's, the rows that are not used say nothing of the bounds.
        samples = paired(x, y, self.limit)
        source = samples.source.part if isinstance(samples.source, Drawn) else x.first(len(samples))
        if is_whole and not items.is_shuffled:
            return replace(samples, source=source)
        seen = f"The class shares of the stream were taken from its first {len(x):,} samples."
        facts = samples.facts if items.is_shuffled else (*samples.facts, seen)
        return replace(samples, source=source, total=None, facts=facts)

    def _saved_dataset(self, folder: Path) -> Samples:
        datasets = needed("datasets", "A Hugging Face data set")
        with refusing(f"{folder} is not a complete Hugging Face data set", "Save it with save_to_disk."):
            data = datasets.load_from_disk(str(folder))
        if isinstance(data, dict):
            if len(data) > 1 and "test" not in data:
                raise InputError(f"{folder} has the splits {', '.join(data)}. Name the folder of one.")
            data = data.get("test", next(iter(data.values())))
        if all(isinstance(kind, datasets.Value | datasets.ClassLabel) for kind in data.features.values()):
            return self._table(table_files.table_of(data.to_pandas(), self.options, self.schema), None)
        return self._stream(data)


def _is_item(part: Any) -> bool:
    """Whether it is one sample or one batch. A list of two such items is not a pair (x, y)."""
    if not isinstance(part, tuple | list) or len(part) != 2:
        return isinstance(part, dict) or hasattr(part, "getbands")
    return hasattr(part[0], "getbands") or () != getattr(part[0], "shape", ()) != np.shape(part[1])
