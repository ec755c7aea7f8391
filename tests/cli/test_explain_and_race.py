import re
from base64 import b64decode
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchgd.cli.explain_and_race import ProblemSource
from torchgd.data import Reading
from torchgd.experiments import explain as lesson
from torchgd.experiments.problem import worked_example
from torchgd.experiments.race import COORDINATE, GRADIENT, verdict
from torchgd.plot import style

PICTURES = {"surface", "contours", "slice", "activation", "rates", "rate-finder", "margin", "kernels", "path", "line"}


@pytest.fixture
def shop(cli):
    """A file with three classes, a missing cell, and names that matplotlib could take for mathematics."""
    random = np.random.default_rng(0)
    rows = [
        f"{i % 3 + random.normal():.3f},{random.normal(500, 90):.1f},{'ab'[i % 2]},{'xyz'[i % 3]}" for i in range(60)
    ]
    Path("shop.csv").write_text("\n".join(["$cost^$,<b>size,colour,kind", ",400.5,a,x", *rows]))


def test_explain_draws_every_picture_of_a_file_into_a_folder_and_tensorboard(cli, shop, monkeypatch):
    monkeypatch.setattr(lesson, "PATH_POINTS", 3)  # and so four frames
    result = cli("explain shop.csv --target kind --feature $cost^$ --feature <b>size --positive x --out pictures")
    assert result.status == 0, result.err
    assert "no number to draw" in result.err
    assert "Warning" not in result.err
    files = {path.stem: path.read_bytes() for path in map(Path, result.out.split())}
    page = files.pop("index").decode()
    assert set(files) == PICTURES
    assert {b64decode(content) for content in re.findall(r'src="data:image/\w+;base64,(.*?)"', page)} == {
        *files.values()
    }
    assert len(re.findall("<h3>.+</h3>\n<p>.{40,}</p>\n<img", page)) == len(PICTURES)
    assert "&lt;b&gt;size" in page and "<b>" not in page
    (run,) = Path("runs").iterdir()
    events = EventAccumulator(str(run)).Reload()
    assert {name: events.Images(f"explain/{name}")[0].encoded_image_string for name in PICTURES} == files

    assert "not empty" in cli("explain --out pictures").err
    assert Path("pictures/line.gif").read_bytes() == files["line"]


def test_numbers_get_labelled_pictures_and_no_svm(cli, shop, monkeypatch):
    monkeypatch.setattr(lesson, "PATH_POINTS", 3)
    monkeypatch.setattr(style, "animate", lambda figure, *_: figure)
    (problem,) = ProblemSource(Path("shop.csv"), target="<b>size", feature=["$cost^$"]).problems(
        Reading(), {}, most_drawn=30
    )
    assert problem.X.shape == (30, 1)
    figures = {Path(name).stem: figure for name, figure, *_ in lesson.Lesson(problem).pictures()}
    assert set(figures) == PICTURES - {"margin", "kernels"}
    panels = [panel for figure in figures.values() for panel in figure.axes if panel.get_label() != "<colorbar>"]
    assert all(panel.get_xlabel() and panel.get_ylabel() for panel in panels)


def test_the_race_on_the_worked_example(cli):
    result = cli("race --tol 1e-4 --seconds 60 --json").json()
    methods = {record["method"]: record for record in result["methods"]}
    assert len(methods) == 13 and "Adam" in methods
    assert methods.pop("grid search")["loss"] == approx(0.3456478371758288, abs=1e-15)
    for name in ("normal equations", "Newton's method"):
        assert (methods[name]["loss"], methods[name]["evaluations"]) == (approx(0.3445945946, abs=1e-10), 1)
    for record in methods.values():
        assert record["arrived"]
        assert record["loss"] == approx(0.3445945946, abs=1e-3)
        assert record["distance"] < 0.03
    assert "beats" in result["verdict"]
    (run,) = Path("runs").iterdir()
    (logged,) = EventAccumulator(str(run)).Reload().Images("race/result")
    assert logged.encoded_image_string == Path(result["picture"]).read_bytes()


def test_the_race_on_a_file_whose_optimum_is_not_unique(cli, shop):
    result = cli("race shop.csv --target kind --seconds 0.03")
    assert result.status == 0, result.err
    assert "grid search is left out" in result.err
    assert "short of the finish line" in result.out
    assert "Exact coordinate descent" in result.out


@pytest.mark.parametrize(("sweeps", "outcome"), [(5, "beats"), (9, "ties with"), (20, "loses to")])
def test_the_verdict_can_go_either_way(sweeps, outcome):
    counts = {COORDINATE: sweeps, GRADIENT: 9}
    assert outcome in verdict([{"method": name, "evaluations": n, "arrived": True} for name, n in counts.items()])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("explain shop.csv --target kind", "Choose with --feature"),
        ("explain shop.csv --target kind --feature colour", "columns of numbers"),
        ("explain shop.csv --target kind --feature kind", "is the target"),
        ("explain shop.csv --target kind --feature <b>size --positive w", "none of the classes"),
        ("explain shop.csv --example one-feature", "not both"),
        ("explain --lr nan", "--lr"),
        ("explain --batch-size 1 --epochs 1000000", "lower --epochs"),
        ("race shop.csv", "--target"),
        ("race --target kind", "none is given"),
        ("race --seconds nan", "--seconds"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(cli, shop, words, message):
    result = cli(words)
    assert result.status != 0
    assert message in result.err
    assert not Path("runs").exists()


def test_explain_draws_the_users_descent_step_by_step_and_says_so():
    problem = worked_example("one-feature")
    descent = lesson.Lesson(problem, lr=0.004, momentum=0.5, batch_size=1, epochs=3)
    contours = next(one for one in descent.pictures() if one.file == "contours.png")
    path = next(line for line in contours.drawing.axes[0].lines if line.get_label() == "SGD").get_xydata()
    assert len(path) == 1 + 3 * 5
    for before, after in pairwise(path):  # each step follows the slope of one row
        steps = -0.004 * (problem.design @ before - problem.y)[:, None] * problem.design
        assert np.isclose(steps, after - before).all(1).any()
    for said in ("SGDM, lr = 0.004, momentum = 0.5", "1 row in each step, 15 steps"):
        assert said in contours.drawing.get_suptitle()
    assert "zigzag" in contours.text


@pytest.mark.parametrize("lr", [0.02, 1e30])
def test_a_rate_that_diverges_is_drawn_and_explained(lr):
    pictures = islice(lesson.Lesson(worked_example("one-feature"), lr, epochs=50).pictures(), 2)
    contours = list(pictures)[-1]
    assert "SGD (diverged)" in contours.drawing.axes[0].get_legend_handles_labels()[1]
    assert "diverged" in contours.text
