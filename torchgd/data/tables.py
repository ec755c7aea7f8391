"""Reading a user's table, beside the other ways to load data. The code is in `torchgd.tables.read`."""

from torchgd.tables.read.reading import read_table
from torchgd.tables.read.schema import Reading

__all__ = ["Reading", "read_table"]
