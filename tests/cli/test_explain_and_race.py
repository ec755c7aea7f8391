from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchgd.cli.problem_options import Source
from torchgd.data import Reading
from torchgd.experiments import explain as lesson
from torchgd.experiments.problem import read_problem
from torchgd.experiments.race import COORDINATE, GRADIENT, verdict
from torchgd.report.figures import animations

PICTURES = {"surface", "contours", "slice", "activation", "rates", "rate-finder", "margin", "kernels", "path", "line"}


@pytest.fixture
def shop(cli):
    """A file with three classes, a missing cell, and names that matplotlib could take for mathematics."""
    random = np.random.default_rng(0)
    rows = [
        f"{i % 3 + random.normal():.3f},{random.normal(500, 90):.1f},{'ab'[i % 2]},{'xyz'[i % 3]}" for i in range(60)
    ]
    Path("shop.csv").write_text("\n".join(["$cost^$,size,colour,kind", ",400.5,a,x", *rows]))


def test_explain_draws_every_picture_of_a_file_into_a_folder_and_tensorboard(cli, shop, monkeypatch):
    monkeypatch.setattr(lesson, "PATH_EPOCHS", 3)  # and so four frames
    result = cli("explain shop.csv --target kind --feature $cost^$ --feature size --positive x --out pictures")
    assert result.status == 0, result.err
    assert "no number to draw" in result.err
    assert "Warning" not in result.err
    files = {path.stem: path.read_bytes() for path in map(Path, result.out.split())}
    assert set(files) == PICTURES
    (run,) = Path("runs").iterdir()
    events = EventAccumulator(str(run)).Reload()
    assert {name: events.Images(f"explain/{name}")[0].encoded_image_string for name in PICTURES} == files

    assert "not empty" in cli("explain --out pictures").err
    assert Path("pictures/line.gif").read_bytes() == files["line"]


def test_numbers_get_labelled_pictures_and_no_svm(cli, shop, monkeypatch):
    monkeypatch.setattr(lesson, "PATH_EPOCHS", 3)
    monkeypatch.setattr(animations, "_animate", lambda figure, *_: figure)
    problem = read_problem(Source(Path("shop.csv"), target="size", feature=["$cost^$"]), Reading(), {}, most_drawn=30)
    assert problem.X.shape == (30, 1)
    figures = {Path(name).stem: figure for name, figure in lesson.pictures(problem)}
    assert set(figures) == PICTURES - {"margin", "kernels"}
    panels = [panel for figure in figures.values() for panel in figure.axes if panel.get_label() != "<colorbar>"]
    assert all(panel.get_xlabel() and panel.get_ylabel() for panel in panels)


def test_the_race_on_the_worked_example(cli):
    result = cli("race --tol 1e-4 --seconds 60 --json").json()
    methods = {record["method"]: record for record in result["methods"]}
    assert len(methods) == 12
    assert methods.pop("grid search")["loss"] == approx(0.3456478371758288, abs=1e-15)
    for name in ("normal equations", "Newton's method"):
        assert (methods[name]["loss"], methods[name]["evaluations"]) == (approx(0.3445945946, abs=1e-10), 1)
    for record in methods.values():
        assert record["arrived"]
        assert record["loss"] == approx(0.3445945946, abs=1e-3)
        assert record["distance"] < 0.03
    assert "beats" in result["verdict"]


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
        ("explain shop.csv --target kind --feature size --positive w", "none of the classes"),
        ("explain shop.csv --example one-feature", "not both"),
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
