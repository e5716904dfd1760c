"""Reading tables, and encoding their columns as features."""

from torchcb.data.columns import Column, as_columns, find, parse
from torchcb.data.features import Features
from torchcb.data.reading import read_file, read_openml
from torchcb.data.schema import Schema

__all__ = [
    "Column",
    "Features",
    "Schema",
    "as_columns",
    "find",
    "parse",
    "read_file",
    "read_openml",
]
