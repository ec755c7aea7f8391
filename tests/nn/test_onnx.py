"""The modules leave by torch's own exporter, and the estimators by skl2onnx."""

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from torchgd import estimators, nn


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Adaline(4, 1),
        lambda: nn.LinearSVM(4, 3),
        lambda: nn.SoftmaxRegression(4, 3),
        lambda: nn.MLP(4, [5], 3),
    ],
    ids=["Adaline", "LinearSVM", "SoftmaxRegression", "MLP"],
)
def test_a_module_exports_through_torch_for_any_number_of_rows(make, tmp_path):
    model, X = make().eval(), torch.randn(7, 4)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    torch.onnx.export(model, (X[:2],), tmp_path / "model.onnx", input_names=["X"], dynamic_shapes=[{0: "rows"}])
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": X.numpy()})
    assert_allclose(scores, model(X).detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("export", [torch.export.export, torch.jit.trace])
def test_the_kernel_module_is_refused_and_never_frozen_at_its_example(export):
    with pytest.raises(RuntimeError, match="KernelSVM computes its kernel outside torch"):
        export(nn.KernelSVM(torch.randn(9, 4)), (torch.randn(2, 4),))


@pytest.mark.parametrize("name", ["LogisticRegression", "LinearSVMClassifier", "KernelSVMClassifier", "Ridge"])
def test_skl2onnx_takes_an_estimators_twin(name):
    from skl2onnx import to_onnx

    X = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    model = getattr(estimators, name)().fit(X, X.argmax(1))
    session = onnxruntime.InferenceSession(to_onnx(model.to_sklearn(), X).SerializeToString())
    predicted = session.run(None, {"X": X})[0].ravel()
    if name == "Ridge":
        assert_allclose(predicted, model.predict(X), atol=1e-5)
    else:
        assert_array_equal(predicted, model.predict(X))
