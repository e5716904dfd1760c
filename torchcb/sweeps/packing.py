"""Pickle a user's classes and functions whole, for workers that cannot import them."""

import io
from collections.abc import Mapping
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


def pack(value: Any, modules: Mapping[str, ModuleType]) -> bytes:
    """A pickle that holds the code of whatever it needs from these modules."""
    known = cloudpickle.list_registry_pickle_by_value()
    added = [module for name, module in modules.items() if name not in known]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Keeps the names of source files, which cloudpickle drops and tracebacks need."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType) and value.co_filename:
            return _from_file, (value.replace(co_filename=""), value.co_filename)
        return super().reducer_override(value)


def _from_file(code: CodeType, filename: str) -> CodeType:
    return code.replace(co_filename=filename)
