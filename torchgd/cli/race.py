"""`torchgd race`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from torchgd.cli import file_options, options
from torchgd.cli.problem_options import Example, Out, Source

if TYPE_CHECKING:
    from torchgd.data.readers.layout import Reading

MOST_SECONDS = 3600


@file_options.grouped(source=Source, columns=file_options.columns, reading=file_options.reading)
def command(
    source: Source,
    columns: dict[str, Any],
    reading: "Reading",
    tol: Annotated[float, Option(help="The finish line: the loss above the optimum's, for each row.")] = 1e-6,
    seconds: Annotated[float, Option(help="How long each method may go on.")] = 3.0,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the random methods' steps.")] = 0,
    out: Out = None,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    as_json: options.Json = False,
) -> None:
    """Race every way to the least squared error, on a worked example or on your own file, and draw the result."""
    if not (0 < tol <= 1 and 0 < seconds <= MOST_SECONDS):
        raise BadParameter(f"--tol must be above 0 and at most 1, and --seconds above 0 and at most {MOST_SECONDS}.")

    from torchgd.experiments.problem import worked_example
    from torchgd.experiments.race import Race, verdict
    from torchgd.report.figures.folder import PictureFolder
    from torchgd.report.terminal import Section, note, show

    example = source.example or Example.ONE_FEATURE
    problem = source.read(reading, columns) if source.file else worked_example(example)
    race, records = Race(problem, tol, seconds, seed), []
    for record in race.results():
        records.append(record)
        if "left_out" in record:
            note(f"{record['method']} is left out. {record['left_out']}", "yellow")
        else:
            note(f"Ran {record['method']}")

    rows = [
        {
            "method": record["method"],
            "final loss": f"{record['loss']:.10g}" + ("" if record["arrived"] else " *"),
            "distance": f"{record['distance']:.1e}",
            "evaluations": f"{record['evaluations']:,}",
            "time": f"{1000 * record['seconds']:,.1f} ms",
        }
        for record in records
        if "left_out" not in record
    ]
    result = {"problem": problem.name, "optimum": race.least, "goal": race.goal, "methods": records}
    title = f"{problem.name}: the least J = SSE/2 is {race.least:.10g}"
    picture = None
    try:
        folder = PictureFolder(logdir, f"race-{problem.name}", out)
        picture = str(folder.save(race.picture(records), Path("race.png"), "race/result"))
    except OSError as error:  # the table is still worth having
        note(f"The picture cannot be saved: {error}", "yellow")
    show(result | {"verdict": verdict(records), "picture": picture}, [Section(title, rows, ["method"])], as_json)
    if not as_json:
        if any("*" in row["final loss"] for row in rows):
            print(f"\n* short of the finish line, J = {race.goal:.10g}")
        print(f"\n{verdict(records)}")
    if picture:
        note(f"\nThe picture is {picture}")
