import io
from base64 import b64decode

import numpy as np
import pytest
import torch
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from PIL import Image
from pytest import approx

from torchgd import History, fit, plot
from torchgd.estimators import (
    AdalineClassifier,
    KernelSVMClassifier,
    LinearRegressor,
    LinearSVMClassifier,
    LogisticRegression,
)
from torchgd.nn import Adaline, LinearSVM, SoftmaxRegression
from torchgd.optim import SGD
from torchgd.plot.fonts import choose_fonts

X, Y = np.array([[1.0], [2], [6], [8], [10]]), np.array([-1, -1, 1, 1, 1])


def drawn(panel, label):
    return next(artist for artist in panel.get_children() if artist.get_label() == label)


@pytest.fixture
def descent():
    """The worked example with its bias fixed at 1."""
    model, trace = Adaline(1, dtype=torch.float64), plot.Trace()
    model.bias.data.fill_(1)
    model.weight.data.fill_(0.9)
    fit(model, SGD([model.weight], 0.001), X, Y, 12, None, reduction="sum", callbacks=[trace])
    return model, X, Y, trace


def test_the_slice_marks_the_worked_values(descent):
    loss, step, derivative = (drawn(p, "each epoch of the descent") for p in plot.weight_slice(*descent).axes)
    assert loss.get_xydata()[[0, -1]].ravel() == approx([0.9, 92.425, 0.02996238, 4.27179306])
    assert (step.get_ydata()[0], derivative.get_ydata()[0]) == approx((-0.1905, 190.5))


def test_paths_lie_on_the_surface_and_over_the_contours(descent):
    model, X, y, trace = descent
    linear, logarithmic = plot.loss_surface(model, X, y, {"SGD": trace}).axes
    assert drawn(linear, "SGD").get_data_3d()[2][:-1] == approx(trace.history.loss)
    assert 10 ** drawn(logarithmic, "SGD").get_data_3d()[2][:-1] == approx(trace.history.loss)
    panel = plot.loss_contours(model, X, y, {"SGD": trace}).axes[0]
    assert drawn(panel, "SGD").get_xydata() == approx(trace.points)
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("bias b", "weight w")


def test_the_errors_reach_from_each_row_to_the_line():
    labels = np.where(Y > 0, "yes", "no")
    (panel,) = plot.activation(AdalineClassifier().fit(X, labels), X, labels).axes
    ends = np.array(drawn(panel, "errors").get_segments())[:, :, 1]
    assert ends[:, 0] == approx(Y)
    assert np.square(np.diff(ends)).sum() / 2 == approx(0.3445945946)
    assert len(drawn(panel, "class +1: yes").get_offsets()) == 3


def with_line(module):
    module.load_state_dict({"weight": torch.tensor([[0.25]]), "bias": torch.tensor([-1.0])})
    return module


def error_lengths(model):
    (panel,) = plot.activation(model, X, Y).axes
    return np.abs(np.diff(np.array(drawn(panel, "errors").get_segments())[:, :, 1])).ravel()


def test_the_errors_are_those_of_the_models_own_loss():
    for model in (with_line(SoftmaxRegression(1)), LogisticRegression().fit(X, Y)):
        of_the_wrong_class = np.asarray(model.predict_proba(X))[np.arange(5), (Y < 0).astype(int)]
        assert error_lengths(model) == approx(2 * of_the_wrong_class, abs=1e-6)
    assert error_lengths(with_line(LinearSVM(1))) == approx([0.25, 0.5, 0.5, 0, 0])
    machine = LinearSVMClassifier().fit(X, Y)
    assert error_lengths(machine) == approx(np.maximum(0, 1 - Y * machine.decision_function(X)))


def test_of_more_than_two_paths_each_has_a_panel_and_a_colour_of_its_own(descent):
    model, X, y, trace = descent
    panels = plot.loss_contours(model, X, y, dict.fromkeys("abc", trace)).axes[:3]
    assert [panel.get_legend_handles_labels()[1] for panel in panels] == [[name, "start", "minimum"] for name in "abc"]
    assert len({panel.lines[0].get_color() for panel in panels}) == 3


def test_regression_has_no_threshold():
    (panel,) = plot.activation(LinearRegressor().fit(X, X[:, 0] ** 2), X, X[:, 0] ** 2).axes
    assert panel.get_legend_handles_labels()[1] == ["rows", "errors", "activation z = w·x + b"]


def test_the_margin_rings_the_support_vectors_of_an_estimator_and_of_a_module():
    module = LinearSVM(1)
    module.load_state_dict({"weight": torch.tensor([[0.5]]), "bias": torch.tensor([-2.0])})
    for model in (LinearSVMClassifier(loss="hinge").fit(X, Y), module):
        (panel,) = plot.margin(model, X, Y).axes
        assert drawn(panel, "support vectors").get_offsets().tolist() == [[2, -1], [6, 1]]


def test_a_diverging_curve_does_not_flatten_the_others():
    histories = {"a": History("fused", [9, 3, 1]), "b": History("fused", [9, 1e9], stop_reason="diverged")}
    (panel,) = plot.loss_curves(histories).axes
    assert drawn(panel, "b (diverged)").get_ydata().tolist() == [9, 1e9]
    assert panel.get_ylim()[1] < 1000


def test_the_rate_curve_diverges_above_two_over_l():
    model = Adaline(1, dtype=torch.float64)
    (panel,) = plot.rate_curve(model, SGD(model.parameters()), X, Y, None, reduction="sum").axes
    rates, losses = drawn(panel, "trials").get_data()
    assert rates[np.isfinite(losses)].max() < 0.0095886 < drawn(panel, "diverged").get_xdata().min()
    assert np.nanmin(losses) == approx(0.3445945946, abs=1e-3)
    assert drawn(panel, "untrained").get_ydata()[0] == approx(2.5)


def test_an_animation_is_saved_frame_by_frame_and_names_stay_text(descent, tmp_path):
    names = plot.Names([r"$\frac{$ a"], "$x^$", ["_no", "\x1b[2J"])
    animation = plot.line_animation(*descent, names=names, frames=3)
    with pytest.raises(ValueError, match=r"\.gif"):
        plot.save(animation, tmp_path / "line.png")
    plot.save(animation, tmp_path / "line.gif")
    with Image.open(tmp_path / "line.gif") as image:
        assert image.n_frames == 3


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.loss_surface(Adaline(1, 3), X, Y), "one output"),
        (lambda: plot.loss_surface(torch.nn.Linear(1, 1), X, Y), "linear models"),
        (lambda: plot.loss_contours(Adaline(1), X, Y, axes=(1, 2)), "two different numbers"),
        (lambda: plot.loss_contours(Adaline(1), X, Y, {"new": plot.Trace()}), "Trace is empty"),
        (lambda: plot.loss_contours(Adaline(1), X, Y, {"new": plot.Trace()}, reduction="sum"), "Trace is empty"),
        (lambda: plot.activation(Adaline(3), np.ones((5, 3)), Y), "one or two features"),
        (lambda: plot.activation(AdalineClassifier(), X, Y), "fitted estimator"),
        (lambda: plot.activation(AdalineClassifier().fit(X, [0, 1, 2, 2, 2]), X, Y), "two classes"),
        (lambda: plot.margin(Adaline(1), X, X[:, 0]), "between two classes"),
        (lambda: plot.loss_curves(History("fused")), "no history"),
    ],
)
def test_what_cannot_be_drawn_is_named(draw, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw()


def test_landscapes_mark_the_minimum_even_if_the_descent_ended_far_from_it(descent):
    model, X, y, trace = descent
    best = np.linalg.lstsq(np.c_[np.ones(5), X], y)[0]
    figure = plot.loss_contours(model, X, y, {"SGD": trace})
    assert drawn(figure.axes[0], "minimum").get_xydata()[0] == approx(best, abs=1e-4)
    assert "SGD, lr = 0.001, all rows in each step, 12 epochs" in figure.get_suptitle()
    along_w = (X[:, 0] @ (y - 1)) / (X[:, 0] @ X[:, 0])
    assert drawn(plot.weight_slice(*descent).axes[0], "minimum").get_xdata() == approx([along_w], abs=1e-4)


def test_a_trace_by_step_passes_through_the_epochs_points_and_leaves_no_hook():
    by_step, by_epoch = plot.Trace(steps=True), plot.Trace()
    for trace in (by_step, by_epoch):
        optimizer = SGD((model := Adaline(1, dtype=torch.float64)).parameters(), 0.001)
        fit(model, optimizer, X, Y, 4, 2, callbacks=[trace])
        assert fit(model, optimizer, X, Y, 1).engine == "fused"
    assert len(by_step.points) == 13
    assert by_step.points[::3] == approx(by_epoch.points)


def test_the_rate_curve_says_how_long_its_trials_are_and_can_add_shorter_fits():
    model, whole = Adaline(1, dtype=torch.float64), {"batch_size": None, "reduction": "sum"}
    figure = plot.rate_curve(model, SGD(model.parameters()), X, Y, **whole, epochs=6)
    assert "3,276 steps" in figure.get_suptitle()
    rate, loss = drawn(figure.axes[0], "fits of 6 epochs").get_xydata()[15]
    assert loss == approx(fit(model, SGD(model.parameters(), rate), X, Y, 6, **whole).loss[-1])


def test_an_svm_states_its_settings():
    (panel,) = plot.margin(KernelSVMClassifier(C=3, gamma=0.5).fit(X, Y), X, Y).axes
    assert [text.get_text() for text in panel.texts] == ["rbf kernel, C = 3, gamma = 0.5"]


def test_a_notebook_shows_figures_and_plays_animations_large_enough_to_project(descent):
    assert Image.open(io.BytesIO(plot.loss_curves(descent[3].history)._repr_png_())).format == "PNG"
    page = plot.line_animation(*descent, frames=2)._repr_html_()
    image = Image.open(io.BytesIO(b64decode(page.split("base64,")[1].split('"')[0])))
    assert image.n_frames == 2 and image.height >= 768


@pytest.mark.filterwarnings("error:Glyph")
def test_a_label_in_another_script_uses_an_installed_font_that_has_it(descent, tmp_path, monkeypatch):
    font = TTFont(str(font_manager.findfont("DejaVu Sans Mono")))
    for table in font["cmap"].tables:
        if table.isUnicode():
            table.cmap[ord("\U000f0001" if table.format == 12 else "A")] = "A"  # no real font has this character
    for name in font["name"].names:
        name.string = "Made Up"
    font.save(tmp_path / "font.ttf")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(tmp_path / "font.ttf")])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    figure = plot.loss_curves(descent[3].history)
    figure.axes[0].set_xlabel("a \U000f0001")
    choose_fonts(figure)
    figure.draw_without_rendering()
    assert "Made Up" in figure.axes[0].xaxis.label.get_fontfamily()
