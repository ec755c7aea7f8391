"""The linear estimators with default settings on drawn problems, beside the quickest of scikit-learn's solvers.

    python scripts/bench/drawn.py [MODEL ...] --seed 100

A peer counts if its objective is as low as ours, or its weights are as near the optimum's or within 5% of them. One
that falls short tries again with a tenth of its tolerance, and only the fit that gets there is timed. Each peer runs in
a forked process, which ends as soon as it has lost. One that runs out of time counts as the time that it was given, so
a limit can only lower our ratio.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from math import inf
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import scipy.sparse
from drawn_problems import FAMILIES, Problem, draw, family_of
from scipy.special import logsumexp
from sklearn import linear_model
from sklearn.base import BaseEstimator, clone
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits
from timing import OURS, SMOKE, Result, Row, print_header, print_row

from torchgd.estimators import LinearRegressor, LinearSVMClassifier, LogisticRegression
from torchgd.history import CustomRule
from torchgd.matrix.arrays import Features, Targets, Vector

NEAR = 0.05  # of the length of the optimum's weights
EXACT_TOL = 1e-6  # of the fit that stands for the optimum, whose weights are then within about 0.1%
EXACT_SECONDS = 10  # after which that fit is stopped, with a note
LARGEST_RATIO = 30  # a peer's fit is stopped once it has taken this many times as long as ours,
PEER_SECONDS, SMALLEST_RATIO = 4, 5  # or this long, if that is at least so many times ours
LARGEST_MATRIX = 4000  # the side of a Hessian or Gram matrix that a peer may try to build
REPEAT_SECONDS, MOST_REPEATS = 0.2, 15  # a quick fit is repeated, and the median is taken
STARTING_SECONDS = 0.05  # that a new process may need on top of a fit's own
SETTLING_SECONDS = 0.2  # for the threads that made the problem to stop spinning
PUBLISHED_SEED, PROBLEMS = 12000, 18


class Contest(NamedTuple):
    """One model on one problem. The peers are in the order in which they tend to win, which stops the rest sooner."""

    X: Features
    y: Targets
    ours: BaseEstimator
    peers: dict[str, BaseEstimator]
    objective: Callable[[Vector, Vector], float]  # of the weights, and of the scores (rows, outputs)


class Fit(NamedTuple):
    """How long a fit took, and how far its weights are from the optimum's, as a share of those."""

    name: str
    seconds: float
    distance: float
    objective: float


class Outcome(NamedTuple):
    problem: str
    ours: Fit
    peer: Fit

    @property
    def ratio(self) -> float:
        return self.peer.seconds / self.ours.seconds


def logistic(problem: Problem) -> Contest:
    X, y, C = problem.X, problem.labels, problem.C
    outputs = y.max() + 1 if y.max() > 1 else 1
    make = partial(linear_model.LogisticRegression, C=C, max_iter=10_000, random_state=0)
    peers = {solver: make(solver=solver) for solver in ("lbfgs", "newton-cg")}
    if X.shape[1] * outputs <= LARGEST_MATRIX:
        peers["newton-cholesky"] = make(solver="newton-cholesky")
    if outputs == 1:
        peers["liblinear"] = make(solver="liblinear")
        peers["liblinear, dual"] = make(solver="liblinear", dual=True)
    peers["sag"] = make(solver="sag")

    def objective(weights: Vector, scores: Vector) -> float:
        if outputs == 1:
            scores = np.column_stack([np.zeros(len(y)), scores])
        return np.square(weights).sum() / 2 + C * (logsumexp(scores, 1) - scores[np.arange(len(y)), y]).sum()

    return Contest(X, y, LogisticRegression(C), peers, objective)


def svm(problem: Problem) -> Contest:
    X, y, C = problem.X, problem.labels, problem.C
    signs = np.where(y[:, None] == (np.unique(y) if y.max() > 1 else 1), 1, -1)
    make = partial(LinearSVC, C=C, max_iter=10_000, random_state=0)
    peers = {"LinearSVC, primal": make(dual=False), "LinearSVC, dual": make(dual=True)}
    peers["LinearSVC, freer bias"] = make(intercept_scaling=10)  # LIBLINEAR penalises the bias

    def objective(weights: Vector, scores: Vector) -> float:
        return np.square(weights).sum() / 2 + C * np.square((1 - signs * scores).clip(0)).sum()

    return Contest(X, y, LinearSVMClassifier(C), peers, objective)


def ridge(problem: Problem) -> Contest:
    X, y = problem.X, problem.numbers
    solvers = ["sparse_cg", "lsqr"] if scipy.sparse.issparse(X) else ["cholesky", "sparse_cg", "lsqr"]
    peers = {solver: linear_model.Ridge(1.0, solver=solver) for solver in solvers}

    def objective(weights: Vector, scores: Vector) -> float:
        return (np.square(weights).sum() + np.square(scores[:, 0] - y).sum()) / 2

    return Contest(X, y, LinearRegressor(1.0), peers, objective)


def lasso(problem: Problem) -> Contest:
    X, y = problem.X, problem.numbers
    alpha = problem.lasso_share * float(np.abs(X.T @ (y - y.mean())).max())
    make = partial(linear_model.Lasso, alpha / len(y), max_iter=100_000, random_state=0)
    peers = {"Lasso": make(), "Lasso, random order": make(selection="random")}
    if not scipy.sparse.issparse(X) and X.shape[1] <= min(LARGEST_MATRIX, len(y)):
        peers = {"Lasso, Gram matrix": make(precompute=True), **peers}

    def objective(weights: Vector, scores: Vector) -> float:
        return alpha * np.abs(weights).sum() + np.square(scores[:, 0] - y).sum() / 2

    return Contest(X, y, LinearRegressor(alpha, l1_ratio=1), peers, objective)


MODELS = {"logistic": logistic, "svm": svm, "ridge": ridge, "lasso": lasso}
TITLES = {"logistic": "Logistic regression", "svm": "Linear SVM", "ridge": "Ridge", "lasso": "Lasso"}


class Referee:
    """Times the fits of one contest, and measures them against its optimum."""

    def __init__(self, contest: Contest, optimum: Vector, processor_time: bool) -> None:
        self._contest = contest
        self._optimum = optimum
        self._clock = time.thread_time if processor_time else time.perf_counter  # a timer coarsens process_time
        self._timer = signal.ITIMER_PROF if processor_time else signal.ITIMER_REAL

    def _seconds(self, model: BaseEstimator) -> float:
        start = self._clock()
        model.fit(self._contest.X, self._contest.y)
        return self._clock() - start

    def _median_seconds(self, model: BaseEstimator, first: float) -> float:
        times = [first]
        while sum(times) < REPEAT_SECONDS and len(times) < MOST_REPEATS:
            times.append(self._seconds(model))
        return median(times[1:] or times)  # the first found the caches cold

    def _judged(self, name: str, model: BaseEstimator, seconds: float) -> Fit:
        weights = np.atleast_2d(model.coef_).astype(float)
        distance = np.linalg.norm(weights - self._optimum) / np.linalg.norm(self._optimum)
        objective = self._contest.objective(weights, self._contest.X @ weights.T + model.intercept_)
        return Fit(name, seconds, float(distance), float(objective))

    def ours(self) -> Fit:
        model = self._contest.ours
        time.sleep(SETTLING_SECONDS)
        return self._judged(OURS, model, self._median_seconds(model, self._seconds(model)))

    def _climb(self, name: str, ours: Fit, limit: float, results: Connection) -> None:
        """In a process of its own, which the timer's signal ends: send each fit, with whether it counts."""
        warnings.simplefilter("ignore")
        model = self._contest.peers[name]
        spent = 0.0
        for tol in model.tol / 10.0 ** np.arange(5):
            signal.setitimer(self._timer, 1.2 * limit + STARTING_SECONDS)
            seconds = self._seconds(model.set_params(tol=tol))
            signal.setitimer(self._timer, 0)
            fit = self._judged(f"{name}, tol {tol:.0e}", model, seconds)
            if fit.distance <= max(NEAR, ours.distance) or fit.objective <= ours.objective:
                results.send((fit._replace(seconds=self._median_seconds(model, seconds)), True))
                return
            # A tighter tolerance would take longer still, so a peer with no time left for one counts as it stands.
            spent += seconds
            is_out_of_time = spent > PEER_SECONDS
            results.send((fit._replace(name=f"{fit.name}, short"), is_out_of_time))
            if is_out_of_time:
                return

    def quickest_peer(self, ours: Fit) -> Fit:
        """If none gets there, those that ended count as if they had, so that a miss is never to our credit."""
        limit = min(LARGEST_RATIO * ours.seconds, max(PEER_SECONDS, SMALLEST_RATIO * ours.seconds))
        best = Fit("none in time", limit, inf, inf)
        misses = []
        for name in self._contest.peers:
            receiver, sender = multiprocessing.Pipe(duplex=False)
            arguments = name, ours, best.seconds, sender
            process = multiprocessing.get_context("fork").Process(target=self._climb, args=arguments)
            process.start()
            process.join()
            if process.exitcode not in (0, -signal.SIGALRM, -signal.SIGPROF):
                raise RuntimeError(f"The peer {name} failed.")
            while receiver.poll():
                fit, counts = receiver.recv()
                if not counts:
                    misses.append(fit)
                elif fit.seconds < best.seconds:
                    best = fit
        if best.distance == inf and misses:
            return min(misses, key=lambda fit: fit.distance)
        return best


def optimum_of(contest: Contest, path: Path | None) -> Vector:
    if path and path.exists():
        return np.load(path)
    X = contest.X.astype(float)
    exact = clone(contest.ours).set_params(tol=EXACT_TOL)
    exact.set_params(callbacks=[CustomRule(lambda run: run.history.seconds[-1] > EXACT_SECONDS)]).fit(X, contest.y)
    if exact.history_.stop_reason == CustomRule.reason:
        print(f"The fit that stands for the optimum was stopped at a gap of {exact.duality_gap_:.1e}.", file=sys.stderr)
    if path:
        np.save(path, np.atleast_2d(exact.coef_))
    return np.atleast_2d(exact.coef_)


def compare(model: str, seed: int, folder: Path | None = None, processor_time: bool = False) -> Outcome:
    """The folder keeps the optimum and the quickest peer for later runs."""
    problem = draw(seed)
    contest = MODELS[model](problem)
    contest.ours.fit(contest.X, contest.y)  # which may compile
    referee = Referee(contest, optimum_of(contest, folder and folder / f"{model}-{seed}.npy"), processor_time)
    ours = referee.ours()
    kept_peer = folder and folder / f"{model}-{seed}-{'processor' if processor_time else 'wall'}.json"
    if kept_peer and kept_peer.exists():
        return Outcome(problem.name, ours, Fit(*json.loads(kept_peer.read_text(encoding="utf-8"))))
    peer = referee.quickest_peer(ours)
    if kept_peer:
        kept_peer.write_text(json.dumps(peer), encoding="utf-8")
    return Outcome(problem.name, ours, peer)


@cache
def published_outcomes(model: str) -> list[Outcome]:
    return [compare(model, PUBLISHED_SEED + k) for k in range(len(FAMILIES) if SMOKE else PROBLEMS)]


def mean_results(model: str) -> dict[str, Result]:
    outcomes = published_outcomes(model)
    note = f"weights within {max(outcome.ours.distance for outcome in outcomes):.1%}"
    return {
        OURS: Result(geometric_mean(outcome.ours.seconds for outcome in outcomes), note),
        "scikit-learn's quickest": Result(geometric_mean(outcome.peer.seconds for outcome in outcomes)),
    }


def worst_results(model: str) -> dict[str, Result]:
    worst = min(published_outcomes(model), key=lambda outcome: outcome.ratio)
    return {OURS: Result(worst.ours.seconds, worst.problem), worst.peer.name: Result(worst.peer.seconds)}


def rows() -> Iterator[Row]:
    for model, title in TITLES.items():
        yield Row("estimator", f"{title}, {PROBLEMS} drawn problems: geometric mean", partial(mean_results, model))
        yield Row("estimator", f"{title}, {PROBLEMS} drawn problems: the worst", partial(worst_results, model))


def report(model: str, seeds: Sequence[int], folder: Path | None, processor_time: bool) -> None:
    print(f"\n### {TITLES[model]}\n")
    print_header("Seed", "Problem", "Ratio", "torchgd", "Off by", "Quickest peer", "Its time", "Off by")
    outcomes = []
    for seed in seeds:
        outcome = compare(model, seed, folder, processor_time)
        outcomes.append(outcome)
        ours, peer = ([f"{1000 * fit.seconds:.1f} ms", f"{fit.distance:.1%}"] for fit in (outcome.ours, outcome.peer))
        print_row(seed, outcome.problem, f"{outcome.ratio:.2f}×", *ours, outcome.peer.name, *peer)
    ratios = [outcome.ratio for outcome in outcomes]
    furthest = max(outcome.ours.distance for outcome in outcomes)
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×; weights within {furthest:.1%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--seed", type=int, required=True, help="of the first problem; the next ones count up from it")
    parser.add_argument("--count", type=int, default=PROBLEMS, help="the number of seeds")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES, help="skip the seeds of others")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the optima and the peers' times there")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine: one thread's own time")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    seeds = [seed for seed in range(options.seed, options.seed + options.count) if family_of(seed) in options.families]
    if not seeds:
        parser.error("none of these seeds is of these families")
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    if options.processor_time:
        os.environ["OMP_NUM_THREADS"] = "1"  # which torchgd reads at each fit
        threadpool_limits(1)
    for model in options.models or MODELS:
        report(model, seeds, options.keep, options.processor_time)


if __name__ == "__main__":
    main()
