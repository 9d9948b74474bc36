"""The files are written here with the schema, and LiteRT's own kernels are the known answers."""

import sys

import flatbuffers
import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from problems import affine, assert_points_hold, exact_affine_distances, labelled
from worker_kit import assert_same_table

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.models.loading import load_model

SAME, VALID, RELU, RELU6 = 0, 1, 1, 3


class Graph:
    def __init__(self):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators = [], []

    def tensor(self, shape, dtype="float32", scale=None, zero=0, axis=0):
        tensor = schema.TensorT()
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, dtype.upper())
        tensor.name = f"t{len(self.graph.tensors)}"
        if scale is not None:
            tensor.quantization = parameters = schema.QuantizationParametersT()
            parameters.scale, parameters.zeroPoint = np.ravel(scale).tolist(), [zero] * np.size(scale)
            parameters.quantizedDimension = axis
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, array, **quantisation):
        index, buffer = self.tensor(array.shape, array.dtype.name, **quantisation), schema.BufferT()
        buffer.data, self.graph.tensors[index].buffer = list(array.tobytes()), len(self.model.buffers)
        self.model.buffers.append(buffer)
        return index

    def add(self, name, inputs, output, kind=None, **settings):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex, operator.inputs, operator.outputs = len(self.graph.operators), inputs, [output]
        if kind:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            operator.builtinOptions = getattr(schema, f"{kind}OptionsT")()
            vars(operator.builtinOptions).update(settings)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return output

    def save(self, folder, inputs=(0,)):
        self.graph.inputs, self.graph.outputs = list(inputs), self.graph.operators[-1].outputs
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        (path := folder / "model.tflite").write_bytes(builder.Output())
        return path


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def whole(*values):
    return np.array(values, np.int32)


def window(stride, padding, size=None, **more):
    sizes = {"filterHeight": size, "filterWidth": size} if size else {}
    return {"strideH": stride, "strideW": stride, "padding": padding} | sizes | more


OPERATORS = [
    (
        "CONV_2D",
        [normal(5, 3, 3, 4), normal(5)],
        (3, 4, 5),
        "Conv2D",
        window(2, SAME, fusedActivationFunction=RELU6),
    ),
    ("CONV_2D", [normal(6, 2, 3, 2), normal(6)], (6, 7, 6), "Conv2D", window(1, SAME, dilationWFactor=2)),
    ("CONV_2D", [normal(5, 3, 3, 4), normal(5)], (6, 7, 5), "Conv2D", window(1, SAME, dilationHFactor=2)),
    (
        "DEPTHWISE_CONV_2D",
        [normal(1, 3, 3, 8), normal(8)],
        (2, 3, 8),
        "DepthwiseConv2D",
        window(2, VALID, depthMultiplier=2),
    ),
    ("MAX_POOL_2D", [], (3, 4, 4), "Pool2D", window(2, SAME, 3)),
    ("AVERAGE_POOL_2D", [], (3, 4, 4), "Pool2D", window(2, SAME, 3, fusedActivationFunction=RELU)),
    ("FULLY_CONNECTED", [normal(3, 168), normal(3)], (3,), "FullyConnected", {}),
    ("FULLY_CONNECTED", [normal(3, 4), normal(3)], (6, 7, 3), "FullyConnected", {"keepNumDims": True}),
    ("BATCH_MATMUL", [normal(3, 4)], (6, 7, 3), "BatchMatMul", {"adjY": True}),
    ("MEAN", [whole(1, 2)], (4,), "Reducer", {}),
    ("REDUCE_MAX", [whole(1)], (1, 7, 4), "Reducer", {"keepDims": True}),
    ("PAD", [whole([0, 0], [0, 1], [2, 1], [0, 0])], (7, 10, 4), None, {}),
    ("RESHAPE", [whole(1, 168)], (168,), None, {}),
    ("TRANSPOSE", [whole(0, 3, 1, 2)], (4, 6, 7), None, {}),
    ("SLICE", [whole(0, 1, 2, 0), whole(1, 3, -1, 2)], (3, 5, 2), None, {}),
    (
        "STRIDED_SLICE",
        [whole(0, -1, 1, 0), whole(0, 0, 6, 0), whole(1, 1, 2, 1)],
        (3, 4),
        "StridedSlice",
        {"beginMask": 9, "endMask": 9, "shrinkAxisMask": 2},
    ),
    ("CONCATENATION", [normal(1, 6, 7, 2)], (6, 7, 6), "Concatenation", {"axis": -1}),
    *[
        (f"RESIZE_{name}", [whole(9, 5)], (9, 5, 4), kind, grid)
        for name, kind in (("BILINEAR", "ResizeBilinear"), ("NEAREST_NEIGHBOR", "ResizeNearestNeighbor"))
        for grid in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ],
    ("SOFTMAX", [], (6, 7, 4), "Softmax", {"beta": 0.5}),
    ("LEAKY_RELU", [], (6, 7, 4), "LeakyRelu", {"alpha": 0.2}),
    ("GELU", [], (6, 7, 4), "Gelu", {"approximate": True}),
    ("L2_NORMALIZATION", [], (6, 7, 4), "L2Norm", {}),
    *[
        (name, [normal(4)], (6, 7, 4), name.title(), {"fusedActivationFunction": RELU})
        for name in ("ADD", "SUB", "MUL", "DIV")
    ],
    *[(name, [normal(4)], (6, 7, 4), None, {}) for name in ("PRELU", "MAXIMUM", "SQUARED_DIFFERENCE")],
    *[
        (name, [], (6, 7, 4), None, {})
        for name in ("RELU", "RELU6", "RELU_N1_TO_1", "HARD_SWISH", "LOGISTIC", "ELU")
    ],
]


@pytest.mark.parametrize(
    ("name", "constants", "shape", "kind", "settings"), OPERATORS, ids=[o[0] for o in OPERATORS]
)
def test_a_float_operator_matches_litert(tmp_path, name, constants, shape, kind, settings):
    graph = Graph()
    inputs = [graph.tensor((1, 6, 7, 4)), *map(graph.constant, constants)]
    graph.add(name, inputs, graph.tensor((1, *shape)), kind, **settings)
    model, x = load_model(graph.save(tmp_path), Options()), 3 * torch.from_numpy(normal(3, 6, 7, 4))
    assert model.gradients and model.approximation is None and model.input_shape == (6, 7, 4)
    torch.testing.assert_close(model.forward(x), model.original(x), atol=1e-4, rtol=1e-4)


def linear_file(folder, kind, rows=1, scale=1 / 255):
    """`affine(3)`, for inputs in 0..255 times `scale`."""
    graph, (weight, bias) = Graph(), (part.detach().numpy() for part in affine(3).parameters())
    weight = weight / np.float32(255 * scale)
    step = float(np.abs(weight).max() / 127)
    integers = (weight / step).round().astype(np.int8)
    if kind in ("int8", "uint8"):
        first = graph.tensor((rows, 24), kind, scale, -128 if kind == "int8" else 0)
        if kind == "uint8":
            first = graph.add("QUANTIZE", [first], graph.tensor((rows, 24), "int8", scale, -128))
        offsets = graph.constant((bias / step / scale).round().astype(np.int32), scale=step * scale)
        operands = [first, graph.constant(integers, scale=step), offsets]
        last = graph.tensor((rows, 3), "int8", 0.04, 5)
    else:
        first, last = graph.tensor((rows, 24)), graph.tensor((rows, 3))
        matrix = (
            graph.constant(integers, scale=step) if kind == "dynamic" else graph.constant(weight.astype(kind))
        )
        if kind == "float16":
            matrix = graph.add("DEQUANTIZE", [matrix], graph.tensor(weight.shape))
        operands = [first, matrix, graph.constant(bias)]
    graph.add("FULLY_CONNECTED", operands, last, "FullyConnected")
    return graph.save(folder)


@pytest.mark.parametrize(("kind", "rows"), [("float16", 3), ("dynamic", 1), ("int8", 2), ("uint8", 1)])
def test_a_linear_file_has_nearly_its_sources_distances(tmp_path, kind, rows):
    x, y = labelled(affine(3), (24,), 8)
    path = linear_file(tmp_path, kind, rows)
    result = af.evaluate(path, (x, y), "l2", budget=300)
    exact = exact_affine_distances(affine(3), x, y, "l2")
    assert np.median(abs(result.distances("l2") - exact)) < 0.01
    assert_points_hold(result, load_model(path, Options()).original, x, y, ties=True)


def test_data_that_would_fall_on_two_levels_is_refused_with_the_flag_that_mends_it(tmp_path):
    x, y = labelled(affine(3), (24,), 8)
    path = linear_file(tmp_path, "int8", scale=1.0)
    with pytest.raises(af.InputError, match=r"over 0\.\.255.*falls on 2 of its 256 levels.*--std 1/255 maps"):
        af.evaluate(path, (x, y), "l2")
    result = af.evaluate(path, (x, y), "l2", budget=300, std="1/255")
    assert np.median(abs(result.distances("l2") - exact_affine_distances(affine(3), x, y, "l2"))) < 0.01


def test_an_unknown_operator_leaves_the_runtime_and_a_warning(tmp_path):
    graph = Graph()
    graph.add("SIN", [graph.tensor((1, 3))], graph.tensor((1, 3)))
    model, x = load_model(graph.save(tmp_path), Options()), torch.rand(4, 3)
    assert not model.gradients and model.approximation is None
    assert "the operator SIN" in model.warnings[0] and "gradient-free search" in model.warnings[0]
    torch.testing.assert_close(model.original(x), x.sin())


def test_damaged_and_unfit_files_are_refused(tmp_path):
    content = (path := linear_file(tmp_path, "int8")).read_bytes()
    for damaged in (b"", b"x,y\n1,2\n", content[:8], content[: len(content) // 2], content[:-30]):
        path.write_bytes(damaged)
        with pytest.raises(af.InputError, match="not a complete TFLite model"):
            load_model(path, Options())
    graph = Graph()
    graph.add("ADD", [graph.tensor((1, 3)), graph.tensor((1, 3))], graph.tensor((1, 3)), "Add")
    with pytest.raises(af.InputError, match="has 2 inputs"):
        load_model(graph.save(tmp_path, (0, 1)), Options())


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "advfrontier.models.loaders.tflite", None)
    with pytest.raises(af.InputError, match=r"pip install 'advfrontier\[tflite\]'"):
        load_model(linear_file(tmp_path, "int8"), Options())


def test_a_real_int8_resnet_is_decided_by_litert_and_steered_by_its_float_variant(shared):
    path, data = shared / "zoo/cifar10-mlperf-int8.tflite", np.load(shared / "data/cifar10-test.npz")
    pixels, model = data["x"][:100].transpose(0, 2, 3, 1), load_model(path, Options())
    scores = model.original(torch.from_numpy(pixels).float())
    interpreter = Interpreter(str(path))
    interpreter.resize_tensor_input(0, pixels.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, (pixels.astype(int) - 128).astype(np.int8))
    interpreter.invoke()
    integers = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_array_equal(scores * 256 - 128, integers)
    assert (scores.argmax(1).numpy() == data["y"][:100]).sum() == 86
    assert (model.approximation(torch.from_numpy(pixels).float()) - scores).abs().amax(1).mean() < 0.03


def test_workers_open_the_file_for_themselves(tmp_path, fake_backend, small_shards):
    path, data = linear_file(tmp_path, "int8"), labelled(affine(3), (24,), 20)
    for workers in (1, 2):
        af.evaluate(path, data, "l2", budget=100, out=tmp_path / str(workers), workers=workers)
    assert_same_table(tmp_path / "1", tmp_path / "2")
