"""`torchgd compare-optimizers`, and scripts/compare_optimizers.py."""

import json
from typing import Annotated

from typer import Exit

from torchgd.cli import options
from torchgd.cli.file_options import grouped
from torchgd.cli.mnist_options import (
    Data,
    Dtype,
    DtypeName,
    Grid,
    LinearModels,
    epochs_option,
    say_how_to_view,
    show_table,
)

EPOCHS = 3
ROUNDING = 1e-5  # a difference in weights that float32's rounding alone can explain


@grouped(grid=Grid, source=Data)
def command(
    grid: Grid,
    source: Data,
    models: LinearModels = None,
    epochs: Annotated[list[int] | None, epochs_option(EPOCHS)] = None,
    dtype: Dtype = DtypeName.float32,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    as_json: options.Json = False,
) -> None:
    """Compare each optimizer with its torch.optim twin on the same batches, and the optimizers with one another."""
    read = source.start_reading(dtype)
    from torchgd.experiments.comparison import compare
    from torchgd.experiments.mnist import open_data
    from torchgd.experiments.sweep import varied
    from torchgd.experiments.tables import objective_table, twin_tables
    from torchgd.report.terminal import note

    recipes = grid.recipes(models, epochs or [EPOCHS])
    data = open_data(read, options.chosen_device(source.device))
    contests = compare(recipes, data, logdir)
    records = [record for contest in contests for record in contest]

    if as_json:
        print(json.dumps(records, indent=2))
    else:
        for table in (*twin_tables(contests, varied(recipes)), objective_table(records, varied(recipes))):
            show_table(table)
        if any(record["model"] == "svm" and (record["max_weight_difference"] or 0) > ROUNDING for record in records):
            note("\nRounding can put a row on the other side of the hinge's kink, and two SVM runs then drift apart.")
    say_how_to_view(logdir)
    if any("diverged" in record for record in records):
        note("Error: some runs diverged. Try a lower --lr", "red")
        raise Exit(1)
