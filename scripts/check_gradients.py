"""Check each model's gradient against autograd and finite differences. See --help."""

from _launch import launch

if __name__ == "__main__":
    launch("gradcheck")
