"""The pictures of a descent. `torchgd.plot` is their public face."""
