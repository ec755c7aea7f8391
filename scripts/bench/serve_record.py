"""Answer Adult's test records one at a time with a saved model: serve_record.py torchgd|peer MODEL RECORDS

It prints the mean time of a call. Each side runs as a process of its own, so that its peak memory is its own too.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path


def ours(model_file: str) -> Callable[[dict], object]:
    import torchgd

    return torchgd.load(model_file).predict_proba


def peer(model_file: str) -> Callable[[dict], object]:
    import joblib
    import pandas as pd

    pipeline = joblib.load(model_file)
    return lambda record: pipeline.predict_proba(pd.DataFrame([record]))


def main(side: str, model_file: str, records_file: str) -> None:
    warnings.simplefilter("ignore")
    answer, records = (ours if side == "torchgd" else peer)(model_file), json.loads(Path(records_file).read_text())
    answer(records[0])
    start = time.perf_counter()
    for record in records:
        answer(record)
    print(json.dumps({"seconds": (time.perf_counter() - start) / len(records)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
