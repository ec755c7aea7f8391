"""`torchgd train --stream`, alone or as one of torchrun's ranks."""

import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from rich.console import Console

from torchgd.cli import overlap
from torchgd.cli.learner import Learner
from torchgd.cli.outcome import Outcome, checked_destination, conclude, new_board
from torchgd.cli.stream_options import Streaming
from torchgd.cli.trial import announce, score_file, score_title, tell, telling_warnings
from torchgd.pipeline.model import TableModel
from torchgd.pipeline.scoring import Score
from torchgd.pipeline.shards.cache import cache_path, open_converted
from torchgd.pipeline.shards.conversion import Recipe
from torchgd.pipeline.shards.converted import Converted
from torchgd.report.terminal import note, speaks

if TYPE_CHECKING:
    from torchgd.training.ranks import Ranks

BEAT_SECONDS = 0.5


class _Conversion:
    """Opens a file's shards in another thread, so that torch loads meanwhile and the ranks can keep in touch."""

    def __init__(self, file: Path, recipe: Recipe, cache: Path) -> None:
        self.notes: list[str] = []
        self._arguments, self._left, self._loaded = (file, recipe, cache), Event(), Event()
        self._status = Console(stderr=True, quiet=not speaks()).status("")
        self._shown = False

    def tick(self, status: str) -> None:
        if self._left.is_set():
            raise CancelledError
        if not self._shown:
            file, _, cache = self._arguments
            note(f"Converting {file} into shards in {cache}")
            self._status.start()
            self._shown = True
        self._status.update(status)

    def before_text(self) -> None:
        self._loaded.wait()  # scikit-learn looks into torch, and must not find it half loaded

    def _open(self) -> Converted:
        try:
            data = open_converted(*self._arguments, self)
        finally:
            self._status.stop()
        if not self._shown:
            note(f"Using the shards in {self._arguments[2]}")
        return data

    @contextmanager
    def started(self) -> Iterator["Future[Converted]"]:
        """Leaving early ends it."""
        with ThreadPoolExecutor(1) as pool:
            try:
                future = pool.submit(self._open)
                overlap.load_libraries()
                self._loaded.set()
                yield future
            finally:
                self._left.set()
                self._loaded.set()


def _result(future: "Future[Converted]", ranks: "Ranks") -> Converted:
    """Once every rank has its own. They meet at short intervals, since a long wait for each other would time out."""
    done = False
    while not done:
        wait([future], BEAT_SECONDS)
        with ranks.together():
            data = future.result() if future.done() else None
        fingerprints = ranks.gather(data and data.fingerprint)
        done = all(fingerprints)
    if len(set(fingerprints)) > 1:
        raise ValueError("the ranks were given different files or options. Every machine needs the same whole file")
    return future.result()


@dataclass
class StreamedTraining:
    """The fields are the command's options."""

    file: Path
    recipe: Recipe
    learner: Learner
    streaming: Streaming
    out: Path | None
    test: Path | None
    logdir: Path
    as_json: bool

    def run(self) -> None:
        told: list[str] = []
        conversion = _Conversion(self.file, self.recipe, cache_path(self.file, self.streaming.cache))
        with conversion.started() as future:
            from torchgd.training.ranks import launched

            with launched(self.learner.device_name()) as ranks:
                with ranks.together():
                    out = self._destination() if ranks.rank == 0 else None
                try:
                    data = _result(future, ranks)
                finally:
                    tell(conversion.notes, told)
                with closing(data):
                    tell(data.notes, told)
                    self.learner = self.learner.for_target(data.model.target.classes is None)
                    board = new_board(self.file, self.learner, data.model.target.classes, self.logdir, self.recipe.seed)
                    outcome = self._train(data, ranks, board, told)
        if out is None:
            return
        out = self.out or checked_destination(None, self.file)  # another run may have taken the free name since
        if self.test:  # which may take long, and so comes after the other ranks have been let go
            with _saved_if_it_fails(outcome.model, out):
                score = score_file(outcome.model, self.test, self.recipe.reading, told)[0]
            outcome.scores, outcome.title = score.figures(_guess(data)), score_title(score.rows, self.test)
        conclude(outcome, self.learner, out, board, told, self.as_json)

    def _destination(self) -> Path:
        """The model's, with all that can be seen to be wrong with the other files before the long work."""
        from torchgd.storage import discard_drafts

        out = checked_destination(self.out, self.file)
        if self.streaming.resume:
            discard_drafts(out)
        if self.test and not self.test.exists():
            raise FileNotFoundError(f"{self.test} does not exist")
        first, second = self.streaming.checkpoints
        if first and second and second.exists() and not first.exists():
            raise ValueError(f"{second} is left from a run whose {first} is gone. Delete it too, to start afresh")
        for checkpoint in filter(None, self.streaming.checkpoints):
            if checkpoint.resolve() == out.resolve():
                raise ValueError(f"--out and --checkpoint would both write to {out}. Give each its own name")
            if checkpoint.exists() and not self.streaming.resume:
                raise ValueError(f"{checkpoint} exists. Add --resume to go on from it, or delete it to start afresh")
        return out

    def _train(self, data: Converted, ranks: "Ranks", board: Any, told: list[str]) -> Outcome:
        from torchgd.cli.stream_fit import StreamFit
        from torchgd.report import ProgressBar

        recipe, streaming = self.recipe, self.streaming
        with ranks.together():
            X, y = data.read(data.spans()[0])
            announce(self.file, data.model.target, data.rows_read, data.rows, y, recipe.regression)
            if self.test and self.test.is_file() and ranks.rank == 0:
                _try_the_start(data.model, self.test, recipe)

        start, named = time.perf_counter(), {"--holdout": recipe.holdout, "--target": data.model.target.column}
        fit = StreamFit(data, self.learner, ranks, recipe.seed, streaming.epochs, streaming.resume, named)
        (first, second), score = streaming.checkpoints, Score(data.model.target.classes)
        with telling_warnings(told):
            model = replace(data.model, estimator=fit(False, first, [board, ProgressBar(str(self.learner.model))]))
            if data.trained_rows < data.rows:
                held = data.spans(trained=False, rank=ranks.rank, ranks=ranks.size)
                score = sum(ranks.gather(sum((model.score(*data.read(span)) for span in held), score)), score)
                model = replace(model, estimator=fit(True, second, [ProgressBar("on all rows")]))
        scores, seconds = score.figures(_guess(data)), time.perf_counter() - start
        return Outcome(model, X, data.roles, data.rows_read, data.rows, scores, score_title(score.rows), seconds)


def _guess(data: Converted) -> float:
    return data.trained_sizes.argmax() if data.model.target.classes else data.targets.mean


def _try_the_start(model: TableModel, test: Path, recipe: Recipe) -> None:
    """A test file that does not suit the model should fail before the training."""
    table = next(model.read_parts(test, recipe.reading))
    model.matrix(table)
    model.target.read(table)


@contextmanager
def _saved_if_it_fails(model: TableModel, out: Path) -> Iterator[None]:
    """A fault far down the test file must not cost the training."""
    from torchgd.pipeline.model_file import save

    try:
        yield
    except (ValueError, OSError):
        save(model, out)
        note(f"Saved {out}, without a score")
        raise
