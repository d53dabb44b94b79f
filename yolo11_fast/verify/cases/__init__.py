"""The table of cases that drives the tests, compilation, `check` and `bench`. Each module here adds its `CASES`."""

import importlib
import pkgutil
from collections.abc import Iterable

from yolo11_fast.verify.case import Case


def all_cases(*tags: str) -> list[Case]:
    """The rows with one of `tags`, or all rows."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [case for module in modules for case in module.CASES if not tags or case.tag in tags]


def first_of_each_op(cases: Iterable[Case]) -> list[Case]:
    firsts: dict[str, Case] = {}
    for case in cases:
        firsts.setdefault(case.op, case)
    return list(firsts.values())
