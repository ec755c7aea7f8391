import copy
import json
import pickle

import pytest

import torchgd
from torchgd.tables.messages import from_json, in_python, option, to_json

TABLE = {"x": [1.5, 2.5, 3.5, 4.5], "y": ["a", "b", "a", "b"]}


def test_a_message_keeps_its_options_wherever_it_is_stored():
    message = "'a --b' needs " + option("l1_ratio", 0.5) + " or " + option("stream", True)
    stored = from_json(json.loads(json.dumps(to_json(message))))
    for kept in (message, stored, pickle.loads(pickle.dumps(message)), copy.deepcopy(message)):
        assert kept == "'a --b' needs --l1-ratio 0.5 or --stream"
        assert in_python(kept) == "'a --b' needs l1_ratio=0.5 or stream=True"


def test_python_is_told_of_keywords():
    with pytest.raises(ValueError, match=r"^kernel= is for model='kernel-svm', and this model is svm\.$"):
        torchgd.train(TABLE, "y", kernel="rbf")
