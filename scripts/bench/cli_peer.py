"""What `torchgd train` does, as a pandas and scikit-learn script: score on held-out rows, refit on all, and save.

python scripts/bench/cli_peer.py FILE TARGET CLASSIFIER OUT
"""

import json
import sys

import joblib
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

CLASSIFIERS = {kind.__name__: kind for kind in (LinearSVC, LogisticRegression, RidgeClassifier, SGDClassifier)}


def main(file: str, target: str, classifier: str, out: str) -> None:
    X = pd.read_csv(file)
    y = X.pop(target)
    numbers = list(X.select_dtypes("number").columns)
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore"), [name for name in X.columns if name not in numbers]),
    )
    model = make_pipeline(columns, CLASSIFIERS[classifier]())
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=0)
    accuracy = model.fit(X_train, y_train).score(X_test, y_test)
    joblib.dump(model.fit(X, y), out)
    print(json.dumps({"accuracy": accuracy}))


if __name__ == "__main__":
    main(*sys.argv[1:])
