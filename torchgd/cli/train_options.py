"""The options of `torchgd train`. Each function turns a group of them into its settings."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchgd.cli import file_options, options
from torchgd.pipeline.options import DEFAULT_HOLDOUT, Kernel, Kind, Learner, RegressionLoss, Split, Streaming


def learner(
    model: Annotated[
        Kind | None,
        Option(case_sensitive=False, show_default="regression for a number, svm for classes", help="The model."),
    ] = None,
    C: Annotated[
        float | None, Option("--C", "-C", show_default="1", help="The loss's weight in an SVM or logistic regression.")
    ] = None,
    alpha: Annotated[
        float | None, Option(show_default="chosen from the rows", help="The penalty of a regression or of ADALINE.")
    ] = None,
    cv: Annotated[bool, Option("--cv", help="Choose C or alpha by cross-validation on the training rows.")] = False,
    l1_ratio: Annotated[
        float | None, Option(show_default="0", help="The penalty's share of L1, which sets weights to zero.")
    ] = None,
    loss: Annotated[
        RegressionLoss | None,
        Option(case_sensitive=False, show_default="squared", help="A regression's loss. huber resists outliers."),
    ] = None,
    kernel: Annotated[Kernel | None, Option(case_sensitive=False, show_default="rbf", help="The SVM's kernel.")] = None,
    gamma: Annotated[float | None, Option(show_default="by the features' variance", help="The kernel's scale.")] = None,
    solver: Annotated[str | None, Option(show_default="auto", help="A linear model's, as sgd, sgdm, adagrad.")] = None,
    balanced: Annotated[bool, Option("--balanced", help="Weigh every class alike, however rare.")] = False,
    device: Annotated[options.DeviceName, Option(case_sensitive=False, help="Where to fit.")] = options.DeviceName.CPU,
) -> Learner:
    options.explain_device_choices()
    where = "auto" if device == options.DeviceName.AUTO else options.chosen_device(device)  # auto needs the data's size
    return Learner(model, C, cv, alpha, l1_ratio, loss, kernel, gamma, solver, balanced, where)


def split(
    holdout: file_options.Holdout = DEFAULT_HOLDOUT,
    seed: file_options.Seed = 0,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Keep rows with the same value, such as a customer, on one side.")
    ] = None,
    time: Annotated[str | None, Option(metavar="COLUMN", help="Hold out the latest rows by this column.")] = None,
) -> Split:
    return Split(holdout, seed, group, time)


def streaming(
    stream: Annotated[
        bool, Option("--stream", help="Train from shards on disk, even if the file fits in memory.")
    ] = False,
    cache: Annotated[
        Path | None,
        Option(file_okay=False, metavar="FOLDER", show_default="the user's cache", help="Where to keep the shards."),
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, show_default="until it converges", help="A fixed budget of passes over the shards.")
    ] = None,
    checkpoint: options.Checkpoint = None,
    resume: options.Resume = False,
) -> Streaming:
    return Streaming(stream, cache, epochs, checkpoint, resume)
