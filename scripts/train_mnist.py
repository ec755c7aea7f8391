"""Train ADALINE and a linear SVM on MNIST with each optimizer. See --help."""

from _launch import launch

if __name__ == "__main__":
    launch("mnist")
