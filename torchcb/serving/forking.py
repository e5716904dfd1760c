"""Keep a forked child from closing what its parent has open.

Closing a SQLite connection folds in the write-ahead log and deletes it, and releasing a lock
releases it for the parent too. A child would do both as it collects garbage or exits.
"""

import ctypes
import os
from weakref import WeakSet

_guarded: WeakSet[object] = WeakSet()


def guard(resource: object) -> None:
    """In a forked child, never finalize this object or what it refers to."""
    _guarded.add(resource)


def _leak_guarded() -> None:
    for resource in _guarded:
        # A list would not do, since the interpreter empties its modules as it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_guarded)
