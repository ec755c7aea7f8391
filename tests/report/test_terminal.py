import json

import pytest
import torch

import torchgd
from torchgd.nn import Adaline
from torchgd.optim import SGD
from torchgd.report import ProgressBar
from torchgd.report.terminal import Section, note, show

TEXT, SHOWN = "[/b]:cat:\x1b[2J{0}", r"[/b]:cat:\x1b[2J{0}"


def test_a_note_stays_text_on_one_line_of_standard_error(capsys):
    note(TEXT * 20)
    assert capsys.readouterr() == ("", SHOWN * 20 + "\n")


def test_a_table_aligns_numbers_right_and_keeps_text(capsys):
    show(None, [Section(TEXT, [{TEXT: TEXT}, {"share of all": "12.5%"}], left=[TEXT]), Section("empty", [])], False)
    output = capsys.readouterr().out
    assert output.count(SHOWN) == 3
    assert output.splitlines()[-1].endswith(" 12.5% ")
    assert "empty" not in output


def test_json_has_null_for_numbers_that_it_cannot_hold(capsys):
    show({"C": float("inf"), "scores": [float("nan"), 0.1, "NaN"]}, [], True)
    assert json.loads(capsys.readouterr().out) == {"C": None, "scores": [None, 0.1, "NaN"]}


def fit(*callbacks):
    model = Adaline(2)
    X, y = torch.eye(2), torch.tensor([0, 1])
    return torchgd.fit(model, SGD(model.parameters(), lr=0.1), X, y, epochs=3, callbacks=callbacks)


def test_the_progress_bar_ends_on_the_last_loss(capsys):
    history = fit(ProgressBar(TEXT))
    output, errors = capsys.readouterr()
    assert output == ""
    assert SHOWN in errors
    assert f"3/3 loss {history.loss[-1]:.4g}" in errors


def test_the_progress_bar_says_why_a_fit_ended_early(capsys):
    def interrupt(run):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(ProgressBar(), interrupt)
    errors = capsys.readouterr().err
    assert "1/3" in errors
    assert "(interrupted)" in errors
