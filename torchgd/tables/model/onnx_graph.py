"""A table model in ONNX's standard operators.

    scores = bias + (numbers − means)/scales · weights + the weights of each missing cell and of each category

All the arithmetic is in float64, which a date, or a price with many digits, needs.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from torchgd.matrix.arrays import Vector, Weights
from torchgd.tables.features.encoders import Category, Date, Indexed, Number
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.read.dates import REAL_DAYS
from torchgd.tables.read.spelling import MISSING, is_whole_number

# These are of 2022, so that older runtimes load the file too. "ai.onnx.ml" has the lookup of strings.
OPERATOR_SETS = {"": 17, "ai.onnx.ml": 3}
IR_VERSION = 8
OUTPUTS = ("prediction", "probabilities")
ROWS = "rows"


class Graph:
    """Collects nodes. A value in the graph is known by its name."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self._names = {*columns, *OUTPUTS}

    def _new_name(self) -> str:
        name = f"value_{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def input(self, column: str, element_type: int, description: str) -> str:
        self.inputs.append(helper.make_tensor_value_info(column, element_type, [ROWS], description))
        return column

    def constant(self, values: ArrayLike, dtype: type | None = np.float64) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), self._new_name()))
        return self.constants[-1].name

    def apply(self, operator: str, *operands: str, domain: str = "", **attributes: object) -> str:
        result = self._new_name()
        self.nodes.append(helper.make_node(operator, operands, [result], domain=domain, **attributes))  # type: ignore[arg-type]
        return result

    def output(self, name: str, value: str, element_type: int, shape: Sequence[int | str]) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, element_type, shape))


def is_onnx(path: Path) -> bool:
    try:
        return bool(onnx.load_model(path, format="protobuf", load_external_data=False).graph.node)
    except DecodeError:
        return False


def _linear_weights(model: TableModel) -> Weights:
    """The model's weights, if it can be exported."""
    if hasattr(model, "framing"):
        raise ValueError("a model of pictures cannot be exported: ONNX has no operators to crop and centre them")
    for feature in model.features:
        if isinstance(feature, Indexed):
            raise ValueError(
                "a model of a LIBSVM file cannot be exported, since it has no named columns. In Python, give "
                "model.estimator.to_sklearn() to skl2onnx"
            )
        if not isinstance(feature, Number | Category):
            raise ValueError(
                f"the text column {feature.column!r} cannot be exported: ONNX's standard operators do not split "
                "words as the model does. Train without that column, or serve the model from Python"
            )
        if feature.column in OUTPUTS:
            raise ValueError(f"the column {feature.column!r} has the name of an output. Rename it, and train again")
    if not (weights := model.fitted.weights()):
        raise ValueError(f"a {model.fitted.name} cannot be exported: only a linear model can")
    return weights


def _number_column(graph: Graph, feature: Number) -> str:
    """The column as (rows, 1), in the units of the feature's mean."""
    if isinstance(feature, Date):
        values = graph.input(feature.column, TensorProto.DOUBLE, "days since 1970-01-01; NaN if missing")
        if feature.with_time:  # a date such as 9999-12-31 stands for none
            is_early = graph.apply("Less", values, graph.constant(REAL_DAYS[0]))
            is_late = graph.apply("GreaterOrEqual", values, graph.constant(REAL_DAYS[1]))
            values = graph.apply("Where", graph.apply("Or", is_early, is_late), graph.constant(np.nan), values)
        else:
            values = graph.apply("Floor", values)
    else:
        unit = f" in {feature.unit}" if feature.unit else ""
        values = graph.input(feature.column, TensorProto.DOUBLE, f"a number{unit}; NaN if missing")
    return graph.apply("Unsqueeze", values, graph.constant([1], np.int64))


def _scores_of_numbers(graph: Graph, numbers: Sequence[tuple[Number, Vector]]) -> str:
    """Each feature comes with its weights, as (its width, outputs)."""
    cells = graph.apply("Concat", *(_number_column(graph, feature) for feature, _ in numbers), axis=1)
    centred = graph.apply("Sub", cells, graph.constant([feature.mean for feature, _ in numbers]))
    standard = graph.apply("Div", centred, graph.constant([feature.scale for feature, _ in numbers]))
    is_known = graph.apply("Less", graph.apply("Abs", cells), graph.constant(np.inf))  # false for NaN too
    standard = graph.apply("Where", is_known, standard, graph.constant(0))
    is_missing = graph.apply("Cast", graph.apply("Not", is_known), to=TensorProto.DOUBLE)

    of_values = [weights[0] for _, weights in numbers]
    of_missing = [weights[1] if feature.flags_missing else np.zeros_like(weights[0]) for feature, weights in numbers]
    features = graph.apply("Concat", standard, is_missing, axis=1)
    return graph.apply("MatMul", features, graph.constant(of_values + of_missing))


def _places_by_spelling(feature: Category) -> dict[str, int]:
    """The stored spellings, and what other programs make of the same cells: True for true, 2.0 for 2, nan for a gap."""
    places = {value: place for place, value in enumerate(feature.values)}
    words = [cased(word) for word in ("true", "false", *MISSING) for cased in (str.lower, str.upper, str.capitalize)]
    whole_numbers = [value.removesuffix(".0") for value in feature.values if is_whole_number(value)]
    for spelling in sorted({"NaN", *words, *whole_numbers, *(f"{number}.0" for number in whole_numbers)}):
        encoded = feature.encode_cell(spelling, notes=[])
        if encoded is None:
            continue
        place, is_known = encoded
        if is_known:
            places[spelling] = place
    return places


def _scores_of_category(graph: Graph, feature: Category, weights: Vector) -> str:
    """A value that the model does not know takes a last row of weights, which are zeros."""
    cells = graph.input(feature.column, TensorProto.STRING, 'a category; "" if missing')
    by_spelling = _places_by_spelling(feature)
    places = graph.apply(
        "LabelEncoder",
        cells,
        domain="ai.onnx.ml",
        keys_strings=list(by_spelling),
        values_int64s=list(by_spelling.values()),
        default_int64=feature.width,
    )
    return graph.apply("Gather", graph.constant(np.vstack([weights, np.zeros_like(weights[0])])), places)


def _scores(graph: Graph, model: TableModel, weights: Vector, bias: Vector) -> str:
    """(rows, outputs)."""
    terms = []
    numbers = []
    for feature, span in model.spans():
        if isinstance(feature, Category):
            terms.append(_scores_of_category(graph, feature, weights[:, span].T))
        elif isinstance(feature, Number):
            numbers.append((feature, weights[:, span].T))
    if numbers:
        terms.append(_scores_of_numbers(graph, numbers))
    return graph.apply("Sum", *terms, graph.constant(bias))


def _scores_by_class(graph: Graph, model: TableModel, scores: str, outputs: int) -> str:
    """(rows, classes), as `TableModel.scores` gives them."""
    if outputs == 1:
        scores = graph.apply("Concat", graph.apply("Neg", scores), scores, axis=1)
    trained = model.fitted.attributes["classes_"]
    if len(trained) == len(model.classes_):
        return scores
    # A class that had no row to train on gets a score below all the others.
    lowest = graph.apply("Sub", graph.apply("ReduceMin", scores, axes=[1]), graph.constant(1))
    places = np.full(len(model.classes_), len(trained))
    places[trained] = np.arange(len(trained))
    with_lowest = graph.apply("Concat", scores, lowest, axis=1)
    return graph.apply("Gather", with_lowest, graph.constant(places, np.int64), axis=1)


def _classify(graph: Graph, model: TableModel, scores: str) -> None:
    labels = graph.constant(model.classes_, dtype=None)
    label_type = graph.constants[-1].data_type
    best = graph.apply("ArgMax", scores, axis=1, keepdims=0)
    graph.output("prediction", graph.apply("Gather", labels, best), label_type, [ROWS])
    if calibration := model.calibration:
        logits = graph.apply("Mul", scores, graph.constant(calibration.scale))
        if calibration.offsets is not None:
            logits = graph.apply("Add", logits, graph.constant(calibration.offsets))
        probabilities = graph.apply("Softmax", logits, axis=1)
        graph.output("probabilities", probabilities, TensorProto.DOUBLE, [ROWS, len(model.classes_)])


def as_onnx(model: TableModel) -> onnx.ModelProto:
    """Its metadata hold the target's name, the `classes` in the order of the probabilities, and the `categories`."""
    weights, bias = _linear_weights(model)
    graph = Graph(model.inputs)
    scores = _scores(graph, model, weights, bias)
    categories = {feature.column: feature.values for feature in model.features if isinstance(feature, Category)}
    metadata = {"target": model.target.column, "categories": json.dumps(categories)}
    if model.target.classes is None:
        prediction = graph.apply("Squeeze", scores, graph.constant([1], np.int64))
        graph.output("prediction", prediction, TensorProto.DOUBLE, [ROWS])
    else:
        _classify(graph, model, _scores_by_class(graph, model, scores, len(bias)))
        metadata["classes"] = json.dumps(model.classes_.tolist())

    places = {column: place for place, column in enumerate(model.inputs)}
    inputs = sorted(graph.inputs, key=lambda value: places[value.name])
    exported = helper.make_model(
        helper.make_graph(graph.nodes, "torchgd", inputs, graph.outputs, graph.constants),
        producer_name="torchgd",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(*pair) for pair in OPERATOR_SETS.items()],
    )
    helper.set_model_props(exported, metadata)
    return exported
