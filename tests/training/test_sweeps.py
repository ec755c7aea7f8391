import threading
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from torchgd import fit, optim
from torchgd.backends.cpu import layouts
from torchgd.nn import SoftmaxRegression
from torchgd.training.sweeps import Prepared, side_by_side


def trained(lr, *data, **options):
    model = SoftmaxRegression(400, 10, dtype=torch.float64)
    fit(model, optim.SGD(model.parameters(), lr), *data, **{"epochs": 2} | options)
    return model.state_dict()


def test_fits_side_by_side_pack_once_and_end_as_they_would_alone(threads, monkeypatch):
    X, y, packings, pack = (
        torch.randn(3000, 400) * (torch.rand(3000, 400) < 0.02),
        torch.arange(3000) % 10,
        [],
        layouts.pack_rows,
    )
    expected = [trained(lr, X, y) for lr in (0.1, 0.2, 0.3)]
    monkeypatch.setattr(layouts, "pack_rows", lambda *a: packings.append(a) or pack(*a))
    threads(2)
    data = Prepared(X, y)
    assert_close(side_by_side([partial(trained, lr, data) for lr in (0.1, 0.2, 0.3)]), expected)
    assert (len(packings), torch.get_num_threads()) == (1, 2)


def test_an_error_in_one_job_stops_the_others(threads):
    started = threading.Event()

    def fails():
        started.wait(10)
        raise ZeroDivisionError

    threads(2)
    endless = partial(trained, 0.1, torch.ones(9, 400), [0] * 9, epochs=10**9, callbacks=[lambda run: started.set()])
    with pytest.raises(ZeroDivisionError):
        side_by_side([fails, endless])
