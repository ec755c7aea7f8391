"""`torchgd train`."""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchgd.cli import file_options, options
from torchgd.cli.learner import Kind, Learner
from torchgd.cli.stream_options import Streaming, require_streamable

if TYPE_CHECKING:
    from torchgd.cli.trial import Trial
    from torchgd.data.readers.layout import Reading
    from torchgd.pipeline.examples import Examples
    from torchgd.pipeline.model import TableModel

MANY_ROWS = 100_000
Out = Annotated[Path | None, Option(metavar="MODEL", show_default="FILE's name", help="Where to save the model.")]


@file_options.grouped(learner=Learner, streaming=Streaming, columns=file_options.columns, reading=file_options.reading)
def command(
    file: file_options.File,
    learner: Learner,
    streaming: Streaming,
    columns: dict[str, Any],
    reading: "Reading",
    target: file_options.Target = None,
    out: Out = None,
    test: file_options.Test = None,
    holdout: file_options.Holdout = file_options.DEFAULT_HOLDOUT,
    seed: file_options.Seed = 0,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    as_json: options.Json = False,
) -> None:
    """Train a model on your own file, score it on rows that it has not seen, and save it."""
    regression = None if learner.model is None else learner.model == Kind.REGRESSION
    if streaming.is_on:
        require_streamable(learner)
        from torchgd.cli.stream import StreamedTraining
        from torchgd.pipeline.shards.conversion import Recipe

        reading = replace(reading, names=[target] if target else [])
        recipe = Recipe(target, reading, regression, holdout=0 if test else holdout, seed=seed, **columns)
        StreamedTraining(file, recipe, learner, streaming, out, test, logdir, as_json).run()
        return

    from torchgd.cli.outcome import Outcome, checked_destination, conclude, new_board
    from torchgd.cli.overlap import preloading
    from torchgd.cli.trial import Trial, open_examples, telling_warnings
    from torchgd.report.terminal import note

    told: list[str] = []
    with preloading(file, target) as wait:
        examples = open_examples(file, target, reading, told, regression=regression, **columns)
        learner = learner.for_target(examples.target.classes is None)
        if test or any(role.kind == "text" for role in examples.roles.values()):
            wait()
        trial = Trial.of(examples, test, reading, holdout, seed, told)
        # Its solver takes a thread for each output, so a linear SVM of two classes leaves the other cores idle.
        idle_cores = learner.model == Kind.SVM and len(examples.target.classes or ()) == 2
        large_refit = len(examples.rows) > len(trial.train[1]) >= MANY_ROWS
        whole = examples.prepare(examples.rows) if idle_cores and large_refit else None

    out, board = checked_destination(out, file), new_board(file, learner, examples.target.classes, logdir, seed)
    start = time.perf_counter()
    with telling_warnings(told):
        if learner.cv:
            learner = learner.with_C(*trial.train, seed)
            note(f"Cross-validation chose C = {learner.C:.4g}")
        scores, model, X = _score_and_refit(learner, examples, trial, whole, seed, board)
    seconds = time.perf_counter() - start
    outcome = Outcome(model, X, examples.roles, len(examples.table), len(examples.rows), scores, trial.title, seconds)
    conclude(outcome, learner, out, board, told, as_json)


def _score_and_refit(
    learner: Learner,
    examples: "Examples",
    trial: "Trial",
    whole: tuple["TableModel", Any] | None,
    seed: int,
    board: Any,
) -> tuple[dict[str, Any], "TableModel", Any]:
    """The trial's scores; and the model of all the rows, with their matrix.

    Args:
        whole: all the rows, prepared, to fit them at the same time as the trial's.
    """
    from torchgd.cli.overlap import fitting_meanwhile
    from torchgd.pipeline.examples import take

    def fit_all(callbacks: list[Any], label: str = "") -> tuple["TableModel", Any]:
        model, X = whole or examples.prepare(examples.rows)
        X = take(X, examples.rows)
        return replace(model, estimator=learner.fit(X, examples.y[examples.rows], seed, callbacks, label)), X

    held_out = len(trial.train[1]) < len(examples.rows)
    afterwards = nullcontext(partial(fit_all, [], "on all rows"))
    with fitting_meanwhile(fit_all) if whole else afterwards as refit:
        estimator = learner.fit(*trial.train, seed, [board], str(learner.model))
        scores = trial.score(estimator)
        model, X = refit() if held_out else (replace(trial.model, estimator=estimator), trial.train[0])
    return scores, model, X
