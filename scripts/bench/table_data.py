"""A made-up CSV file, for timing the commands.

It has 12 columns of numbers on different scales, two with empty cells, 4 of categories, and two classes that a noisy
linear rule decides.
"""

from pathlib import Path

NUMBERS, CATEGORIES = 12, (3, 5, 8, 12)
CHUNK = 250_000


def write_table(path: Path, rows: int, for_testing: bool = False) -> None:
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(0)
    weights, scales = random.normal(size=NUMBERS), 10.0 ** random.integers(0, 4, NUMBERS)
    effects = [random.normal(size=count) for count in CATEGORIES]
    random = np.random.default_rng(1) if for_testing else random  # other rows, by the same rule
    for start in range(0, rows, CHUNK):
        size = min(CHUNK, rows - start)
        values = random.normal(size=(size, NUMBERS))
        score = values @ weights + random.logistic(size=size)
        values[:, :2][random.random((size, 2)) < 0.02] = np.nan
        frame = pd.DataFrame(((values + 3) * scales).round(2)).add_prefix("amount_")
        for index, effect in enumerate(effects):
            codes = random.integers(len(effect), size=size)
            frame[f"group_{index}"] = np.array([f"kind_{code}" for code in range(len(effect))])[codes]
            score += effect[codes]
        frame["outcome"] = np.where(score > 0, "yes", "no")
        frame.to_csv(path, mode="a" if start else "w", header=not start, index=False)


def write_wide_table(path: Path, rows: int, columns: int, for_testing: bool = False) -> None:
    """Like measurements of gene expression: a tenth of the columns differ a little between the two classes."""
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(0)
    effects = 0.3 * random.normal(size=columns) * (random.random(columns) < 0.1)
    random = np.random.default_rng(1) if for_testing else random
    is_ill = random.random(rows) < 0.5
    frame = pd.DataFrame((8 + random.normal(size=(rows, columns)) + np.outer(is_ill, effects)).round(4))
    frame.add_prefix("gene_").assign(outcome=np.where(is_ill, "yes", "no")).to_csv(path, index=False)
