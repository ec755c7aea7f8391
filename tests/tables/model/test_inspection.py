import numpy as np
import pandas as pd

import torchgd
from torchgd.report.summary import model_sections
from torchgd.tables.model.inspection import inspect_model


def houses():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(3000, 4)), columns=list("abcd"))
    frame["town"] = random.choice(list("pqrstuvw"), 3000)
    return frame.assign(price=frame.a + 3 * frame.b + 5 * (frame.town == "q") + random.normal(0, 0.1, 3000))


def test_inspect_shows_the_weights_that_an_l1_penalty_kept_largest_first():
    model = torchgd.train(houses(), "price", l1_ratio=1, alpha=50)
    record = inspect_model(model)
    kept = [row["feature"] for row in record["weights"] if row["weight"]]
    assert (kept, np.count_nonzero(model.estimator.coef_)) == (["town = q", "b", "a"], 3)
    *_, weights = model_sections(record)
    assert [row["feature"] for row in weights.rows] == kept


def test_a_category_of_one_row_is_ranked_by_its_effect_over_all_the_rows():
    frame = houses()
    frame.loc[0, ["town", "price"]] = "castle", 100
    ranked = [row["feature"] for row in torchgd.train(frame, "price", holdout=0, alpha=1e-3).report["influential"]]
    assert ranked[:3] == ["b", "town = q", "a"]
    assert "town = castle" not in ranked[:5]
