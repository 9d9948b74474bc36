"""ONNX's TreeEnsembleClassifier, TreeEnsembleRegressor and TreeEnsemble, as onnxruntime runs them."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from advfrontier.data.categories import Categorical
from advfrontier.models.loaders.onnx_columns import KEEPING_VALUES
from advfrontier.models.trees.cells import TreeModel
from advfrontier.models.trees.ensemble import LEAF
from advfrontier.models.trees.onnx_steps import Feed, Part, settings_of, stage_at
from advfrontier.models.trees.splits import (
    Floats,
    Indices,
    Link,
    Nodes,
    Splits,
    UnreadableError,
    before_float32,
    below,
    by_class,
    check_size,
    identity,
    logistic32,
    numbers,
    unfolded,
    with_two_classes,
)
from advfrontier.models.trees.steps import Source

_MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER = range(7)
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""TreeEnsemble has the numbers of these names."""
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)


def read_onnx(
    proto: ModelProto,
    feed: Feed,
    sources: Mapping[str, Sequence[Source]] | None,
    coded: Mapping[int, Categorical],
    batch: NDArray[Any],
) -> TreeModel | None:
    """`sources` are those of each input's columns. None if one input takes the batch as it is."""
    found = [node for node in proto.graph.node if node.op_type.startswith("TreeEnsemble")]
    if not found:
        return None
    if len(found) > 1:
        raise UnreadableError(f"The graph combines {len(found)} tree ensembles, and only one can be read.")
    (node,), settings = found, settings_of(found[0])
    for key, names, allowed in (("post_transform", _TRANSFORMS, 3), ("aggregate_function", _AGGREGATES, 2)):
        value = settings.get(key, "NONE" if key == "post_transform" else "SUM")
        settings[key] = name = names[value] if isinstance(value, int) else value
        if name not in names[:allowed]:
            raise UnreadableError(f"The {key} of the graph's {node.op_type} is {name}, which cannot be read.")
    stage = stage_at(proto, node.input[0], feed, sources, batch)
    splits = _splits(proto, node, settings, stage.example)
    link = _after_the_trees(proto, node, splits, splits.own_scores(stage.example).dtype)
    return TreeModel(replace(splits, link=link), stage, coded)


def _splits(proto: ModelProto, node: NodeProto, settings: dict[str, Any], example: NDArray[Any]) -> Splits:
    classes = len(settings.get("classlabels_int64s", ())) or len(settings.get("classlabels_strings", ()))
    outputs, dtype = classes or settings["n_targets"], example.dtype
    read = _listed_nodes if node.op_type == "TreeEnsemble" else _numbered_nodes
    nodes, base = unfolded(read(settings, outputs, dtype)), _array(settings, "base_values")
    if settings["aggregate_function"] == "AVERAGE":
        nodes = replace(nodes, values=nodes.values / len(nodes.roots))
    plain = deepcopy(node)
    for place in [k for k, one in enumerate(plain.attribute) if one.name == "post_transform"]:
        del plain.attribute[place]
    raw, own = (_scores_of(proto, one, dtype) for one in (plain, node))
    cut = 0.0
    if classes == 2:
        # The label goes by one score alone: above a half if it is the only one and no weight is negative.
        ids, weights = _array(settings, "class_ids").astype(int), _array(settings, "class_weights")
        cut = 0.5 * (ids.min() == ids.max() and weights.min() >= 0)
        nodes, base = replace(nodes, values=with_two_classes(nodes.values[:, ids.max(), None])), base[-1:]
        outputs = 1

    def own_scores(table: NDArray[Any]) -> NDArray[Any]:
        return raw(table)[:, -outputs:]

    has_set = np.asarray(settings["nodes_modes"], object) == _MEMBER
    link: Link | None = None
    if outputs == 1:  # whether the post_transform applies to it depends on onnxruntime's release
        sums, given = own_scores(example)[:, 0].astype(np.float64), own(example)[:, -1]
        link = next((one for one in (identity, _logistic) if np.allclose(one(sums), given, atol=1e-6)), None)
    return Splits(
        nodes,
        with_two_classes(base if len(base) else np.zeros(outputs)),
        np.float32,  # that of the output, even where the sums are in float64
        numbers,
        own_scores,
        link,
        cut,
        # onnxruntime truncates a number for some sets and not for others, so only whole ones are certain.
        categories=dict.fromkeys(np.array(settings["nodes_featureids"])[has_set].tolist()),
        lookup="a BRANCH_MEMBER node",
    )


def _logistic(margins: Floats) -> NDArray[np.float32]:
    """onnxruntime's trees get a small probability as 1 minus a large one, so its steps are coarse."""
    large = logistic32(np.abs(margins))
    return np.where(margins < 0, 1 - large, large)


def _scores_of(
    proto: ModelProto, node: NodeProto, dtype: Any, name: str | None = None
) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """The last output of a node, from its first input or from that of this name."""
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    given = helper.make_tensor_value_info(name or node.input[0], kind, None)
    part = Part(proto, [node], [given], node.output[-1:])
    return lambda table: part.run({given.name: table.astype(dtype)}, node.output[-1]).reshape(len(table), -1)


def _rises(node: NodeProto, constants: Mapping[str, NDArray[Any]], is_one_score: bool) -> bool:
    """Whether it keeps the order of the scores. A sum or a power can round two different ones to a tie."""
    kind, others = node.op_type, [constants[name] for name in node.input if name in constants]
    if kind in ("Sub", "Div") and node.input[0] in constants:
        return False
    if kind in ("Mul", "Div"):
        return bool(others[0].min() == others[0].max() > 0)
    return is_one_score and kind in ("Add", "Sub", "Exp", "Sigmoid") and all(one.size == 1 for one in others)


def _after_the_trees(proto: ModelProto, trees: NodeProto, splits: Splits, dtype: Any) -> Link | None:
    """The link, if all that follows keeps the order of the classes and can be told."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    is_classifier, link = trees.op_type == "TreeEnsembleClassifier", splits.link
    scores, labels = {trees.output[-1]}, set(trees.output[:-1])

    def then(link: Link, step: Link) -> Link:
        return lambda margins: step(link(margins)[:, None])[:, -1]

    for node in proto.graph.node:
        kind, taken = node.op_type, [name for name in node.input if name not in constants]
        if not (scores | labels).intersection(taken):
            continue
        on_scores, on_labels = (len(taken) == 1 and taken[0] in names for names in (scores, labels))
        looks_up = kind in ("Gather", "ArrayFeatureExtractor") and node.input[0] in constants
        if on_labels and (kind in KEEPING_VALUES or looks_up):
            labels.update(node.output)
            continue
        if on_scores and kind == "ArgMax" and not is_classifier and link is None:
            labels.update(node.output)
            continue
        scores.update(node.output)
        if on_scores and kind == "Cast" and (to := settings_of(node)["to"]) in _FLOATS:
            dtype = helper.tensor_dtype_to_np_dtype(to)
        elif on_scores and _rises(node, constants, link is not None and not is_classifier):
            link = link and then(link, _scores_of(proto, node, dtype, taken[0]))
        elif on_scores and kind in ("Sigmoid", "Softmax") and not is_classifier:
            link = None
        elif not on_scores or kind == "Cast" or kind not in (*KEEPING_VALUES, "ZipMap"):
            raise UnreadableError(f"The graph has a {kind} node after its trees, which cannot be read.")
    if others := [value.name for value in proto.graph.output if value.name not in scores | labels]:
        given = {value.name for value in proto.graph.input} - set(constants)
        for node in proto.graph.node:
            given.update(node.output if given.intersection(node.input) else ())
        if apart := given.intersection(others):
            raise UnreadableError(f"The graph's output {min(apart)} does not come from its trees.")
    return link


def _array(settings: Mapping[str, Any], key: str) -> Floats:
    return np.asarray(settings.get(f"{key}_as_tensor", settings.get(key, ())), np.float64).ravel()


def _numbered_nodes(settings: Mapping[str, Any], outputs: int, dtype: Any) -> Nodes:
    """In the older operators, a node is known by its tree's number and its own."""

    def keys(trees: str, nodes: str) -> NDArray[np.int64]:
        return np.asarray(np.array(settings[trees], np.int64) << 32 | settings[nodes])

    own = keys("nodes_treeids", "nodes_nodeids")
    check_size(len(own), max(outputs, 2))
    order = np.argsort(own)

    def places(trees: str, nodes: str) -> Indices:
        return np.asarray(order[np.searchsorted(own[order], keys(trees, nodes)).clip(max=len(own) - 1)])

    numbers = {name: k for k, name in enumerate(_MODES)} | {"LEAF": LEAF}
    modes = np.array([numbers[name] for name in settings["nodes_modes"]])
    prefix, values = "class" if "class_ids" in settings else "target", np.zeros((len(own), outputs))
    leaves = places(f"{prefix}_treeids", f"{prefix}_nodeids")
    np.add.at(values, (leaves, settings[f"{prefix}_ids"]), _array(settings, f"{prefix}_weights"))
    roots = np.flatnonzero(np.diff(own >> 32, prepend=-1))
    is_scored = np.tile((modes != LEAF)[:, None], outputs)
    is_scored[leaves, settings[f"{prefix}_ids"]] = True
    always = np.asarray(np.logical_and.reduceat(is_scored, roots).any(0))
    always = always[max(settings["class_ids"])] if prefix == "class" and outputs == 2 else always
    # onnxruntime leaves out an output to which none of the leaves that were reached adds.
    if not always.all() and (
        _array(settings, "base_values").any() or (prefix == "class" and values.min() < 0)
    ):
        raise UnreadableError("The graph's trees may give a class no score at all.")
    return Nodes(
        roots,
        np.where(modes == LEAF, LEAF, settings["nodes_featureids"]),
        places("nodes_treeids", "nodes_truenodeids"),
        places("nodes_treeids", "nodes_falsenodeids"),
        _missing_right(settings, modes),
        with_two_classes(values),
        _flips(modes, _array(settings, "nodes_values"), np.empty(0), dtype),
    )


def _listed_nodes(settings: Mapping[str, Any], outputs: int, dtype: Any) -> Nodes:
    """TreeEnsemble lists its leaves apart. Here they follow all the splits."""
    modes, weights = _array(settings, "nodes_modes").astype(int), _array(settings, "leaf_weights")
    check_size(len(modes) + len(weights), max(outputs, 2))

    def with_leaves(values: ArrayLike, of_leaves: Any) -> NDArray[Any]:
        return np.append(values, np.full(len(weights), of_leaves))

    left, right = (
        with_leaves(
            settings[f"nodes_{side}nodeids"] + len(modes) * np.array(settings[f"nodes_{side}leafs"]), 0
        )
        for side in ("true", "false")
    )
    values = by_class(weights, np.array(settings["leaf_targetids"]), outputs)
    return Nodes(
        np.array(settings["tree_roots"]),
        with_leaves(settings["nodes_featureids"], LEAF),
        left,
        right,
        with_leaves(_missing_right(settings, modes), False),
        np.pad(values, ((len(modes), 0), (0, 0))),
        _flips(modes, _array(settings, "nodes_splits"), _array(settings, "membership_values"), dtype),
    )


def _missing_right(settings: Mapping[str, Any], modes: Indices) -> NDArray[np.bool_]:
    """Left is the branch for true. NaN fails every comparison but that of inequality."""
    tracks = np.asarray(settings.get("nodes_missing_value_tracks_true") or 0)
    return np.asarray((tracks == 0) & (modes != _NEQ))


def _flips(modes: Indices, limits: Floats, members: Floats, dtype: Any) -> list[tuple[Indices, ArrayLike]]:
    """`members` are the sets of the nodes that have one, each ended by NaN."""
    owners = np.flatnonzero(modes == _MEMBER)[np.cumsum(np.isnan(members))[~np.isnan(members)]]
    distinct = np.unique(np.column_stack([owners, members[~np.isnan(members)]]), axis=0)
    owners, members = distinct[:, 0].astype(np.intp), distinct[:, 1]
    limits = limits if dtype == np.float64 else limits.astype(np.float32).astype(np.float64)
    under, over, starts_right = (
        np.flatnonzero(np.isin(modes, own))
        for own in ((_LT, _GTE, _EQ, _NEQ), (_LEQ, _GT, _EQ, _NEQ), (_GTE, _GT, _EQ, _MEMBER))
    )
    flips = [(under, below(limits[under])), (over, limits[over]), (owners, below(members)), (owners, members)]
    cast = identity if dtype.kind == "f" else before_float32
    return [(starts_right, -np.inf), *((nodes, cast(values)) for nodes, values in flips)]
