"""Scores and calibration, against scikit-learn."""

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn import metrics

from torchgd.tables.scores import ranking
from torchgd.tables.scores.calibration import Calibrator, ScoredRows
from torchgd.tables.scores.scoring import ClassScore, RegressionScore

PARTS = [slice(0, 7), slice(7, None)]


def figures_of(classes, y, scores):
    logs = log_softmax(scores, 1)
    return sum((ClassScore.of(classes, y[own], scores[own], logs[own]) for own in PARTS), ClassScore(classes)).figures()


def test_class_scores_add_up_to_scikit_learns():
    random = np.random.default_rng(0)
    y, scores = random.integers(-1, 4, 90), random.normal(size=(90, 5))
    figures, predicted, known = figures_of("abcde", y, scores), scores.argmax(1), y >= 0
    expected = metrics.precision_recall_fscore_support(y, predicted, labels=range(5), zero_division=0)
    found = [[row[key] for row in figures["classes"]] for key in ("precision", "recall", "f1", "rows")]
    np.testing.assert_allclose(found, expected)
    assert figures["accuracy"] == metrics.accuracy_score(y, predicted)
    top = metrics.top_k_accuracy_score(y[known], scores[known], k=3, labels=range(5), normalize=False)
    assert figures["top_3_accuracy"] == top / 90
    probabilities = np.exp(log_softmax(scores[known], 1))
    assert figures["log_loss"] == pytest.approx(metrics.log_loss(y[known], probabilities, labels=range(5)))


@pytest.mark.parametrize("rare", [0, 1])
@pytest.mark.parametrize(("digits", "kept", "error"), [(1, 1000, 1e-12), (9, 300, 0.02)], ids=["ties", "coarse"])
def test_ranking_is_about_the_rare_class(monkeypatch, rare, digits, kept, error):
    monkeypatch.setattr(ranking, "MOST_SCORES", kept)
    random = np.random.default_rng(0)
    positive = random.random(1000) < 0.08
    z = (2 * positive + random.normal(size=1000)).round(digits)
    figures = figures_of("ab", np.where(positive, rare, 1 - rare), np.outer(z, [-1, 1] if rare else [1, -1]))
    assert (figures["positive_class"], figures["rare_class"]) == ("ab"[rare], True)
    assert figures["roc_auc"] == pytest.approx(metrics.roc_auc_score(positive, z), abs=error)
    assert figures["average_precision"] == pytest.approx(metrics.average_precision_score(positive, z), abs=error)
    for point in figures["thresholds"] if digits == 1 else ():
        flagged = z >= point["score"]
        expected = [positive[flagged].mean(), flagged[positive].mean(), flagged.mean()]
        assert [point["precision"], point["recall"], point["flagged"]] == pytest.approx(expected, abs=error)


def test_regression_scores_add_up_to_scikit_learns():
    y, predicted = np.random.default_rng(0).normal(1e9, 1, (2, 90))
    figures = sum((RegressionScore.of(y[own], predicted[own]) for own in PARTS), RegressionScore()).figures()
    measures = {"r2": metrics.r2_score, "rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error}
    for name, measure in measures.items():
        assert figures[name] == pytest.approx(measure(y, predicted))


@pytest.mark.parametrize("classes", [2, 6])
@pytest.mark.parametrize("tilt", [0, 1])
def test_calibration_finds_the_true_probabilities(classes, tilt):
    random = np.random.default_rng(0)
    scores = random.normal(0, 0.01, (20_000, classes))
    true = log_softmax(150 * scores + tilt * (np.arange(classes) % 2), 1)
    y = (true + random.gumbel(size=true.shape)).argmax(1)
    calibration = Calibrator(ScoredRows(scores, y), np.bincount(y)).fitted()
    assert np.abs(np.exp(calibration.log_probabilities(scores)) - np.exp(true)).max() < 0.03
    assert (calibration.offsets is not None) == tilt


def test_a_weak_models_calibration_keeps_the_shares_though_few_rows_are_held_out():
    y = np.arange(200) % 2
    for seed in range(20):
        z = np.random.default_rng(seed).normal(size=200) + 0.5 * y + 0.1  # which leans to the second class
        held = ScoredRows(np.outer(z, [-1, 1]), y)
        sizes = np.array([500, 500])
        means = held.mean_probabilities(Calibrator(held, sizes).fitted(), sizes)
        assert means == pytest.approx([0.5, 0.5], abs=0.02)


def test_one_wild_row_does_not_flatten_the_probabilities():
    random = np.random.default_rng(0)
    z = random.normal(size=1000)
    y = (4 * z > random.logistic(size=1000)).astype(int)
    z[0] = 1e7
    assert Calibrator(ScoredRows(np.outer(z, [-1, 1]), y), np.array([9, 9])).fitted().scale == pytest.approx(
        2, rel=0.25
    )


def test_a_few_rows_that_are_all_right_do_not_imply_certainty_nor_wrong_ones_a_reversal():
    scores, y, sizes = np.array([[1.0, -1], [-1, 1]] * 4), np.array([0, 1] * 4), np.array([9, 9])
    assert np.exp(Calibrator(ScoredRows(scores, y), sizes).fitted().log_probabilities(scores))[0, 0] == pytest.approx(
        0.9, abs=1e-3
    )
    assert 0 < Calibrator(ScoredRows(scores, 1 - y), sizes).fitted().scale < 0.01
