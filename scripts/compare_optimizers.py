"""Run each optimizer beside its torch.optim twin. See --help."""

from _launch import launch

if __name__ == "__main__":
    launch("compare-optimizers")
