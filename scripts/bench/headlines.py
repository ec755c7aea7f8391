"""Patterns for the rows that open the benchmarks page, by job, and for those of the README's chart."""

JOBS = {
    "Training with `fit`": (
        r"epochs of hinge, Adagrad, batch (1|64|of all): MNIST$",
        r"epochs of softmax, Adam, batch 64: (MNIST|Banking77)",
        r"network of (32|256 and 128) hidden units, Adam, batch 64: ",
        r"^16 settings",
        r"nn\.Linear with cross_entropy",
    ),
    "An optimizer's step": (r"^(SGDM|AdamW|RMSprop) step: (Linear 784×10|300 tensors of 1,000|ResNet-18)$",),
    "Logistic regression and L1": (
        r"^Logistic regression, C = .*: (MNIST|Banking77|20 News|a9a|made-up)",
        r"^Logistic regression, 10 values",
        r"^(Lasso,|L1 logistic)(?!.* drawn problems)",
    ),
    "Linear models on drawn problems": (r" drawn problems: ",),
    "Linear SVMs and least squares": (
        r"^Linear SVM, hinge, C = ",
        r"^Linear SVM, squared_hinge: (a9a|Banking77)$",
        r"^ADALINE: MNIST",
        r"^Regression: (California|150,000 × 130|10,000,000 × 20)$",
    ),
    "Kernel SVMs": (r"^Kernel SVM, rbf, C = \d+(, predict)?: (MNIST|a9a)$", r"^Kernel SVM, rbf, C = 10: satimage$"),
    "From a file to predictions": (
        r"^(train|predict): (a CSV file of (1,000(,000)? × 16|300 × 5,000)|20 Newsgroups)$",
        r"^predict_proba",
        r"^train --stream, .*LIBSVM file of 4,",
    ),
}

CHART = {
    "10 epochs of MNIST, batch 64": r"^10 epochs of hinge, Adagrad, batch 64: MNIST$",
    "3 epochs of MNIST, 32 hidden units": r"network of 32 hidden units, Adam, batch 64: MNIST$",
    "AdamW's step, a small network": r"^AdamW step: MLP 784-256-128-10$",
    "AdamW's step, ResNet-18": r"^AdamW step: ResNet-18$",
    "Softmax regression on MNIST": r"^Logistic regression, C = .*: MNIST$",
    "Logistic regression, mean of drawn problems": r"^Logistic regression, .* drawn problems: geometric mean$",
    "Linear SVM on MNIST": r"^Linear SVM, hinge, C = .*: MNIST$",
    "Linear SVM, mean of drawn problems": r"^Linear SVM, .* drawn problems: geometric mean$",
    "Lasso, mean of drawn problems": r"^Lasso, .* drawn problems: geometric mean$",
    "Ridge, mean of drawn problems": r"^Ridge, .* drawn problems: geometric mean$",
    "RBF SVM on MNIST": r"^Kernel SVM, rbf, C = 10: MNIST$",
    "torchgd train, 1,000 rows": r"^train: a CSV file of 1,000 × 16$",
    "torchgd train, a million rows": r"^train: a CSV file of 1,000,000 × 16$",
}
