"""The one place where a measurement can overrule a modelled launch config or threshold.

A choice is a pure function of its name, its key and the table in use. Nothing is timed here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

Choice = TypeVar("Choice")
Key = tuple[int | str, ...]


class Question(NamedTuple):
    name: str
    key: Key  # All that the best answer depends on: sizes, element size and layout.


# Set by whoever can read the tables. Given a GPU's index, it returns the measured answers for that GPU.
measured: Callable[[int | None], Mapping[Question, Any]] = lambda device_index: {}  # noqa: E731
_examiner: Callable[[Question, Sequence[Any]], Any] | None = None


def choose(name: str, device_index: int | None, key: Key, candidates: Sequence[Choice]) -> Choice:
    """The measured winner, or else the first candidate, which is the modelled rule's.

    Candidates are booleans, integers or named tuples of them. Each must give a right result for this key. Call this
    on every launch, and cache the list of candidates instead.
    """
    question = Question(name, key)
    if _examiner is not None:
        return _examiner(question, candidates)
    answer = measured(device_index).get(question)
    return candidates[candidates.index(answer) if answer is not None and answer in candidates else 0]


@contextmanager
def answered_by(examiner: Callable[[Question, Sequence[Any]], Any]) -> Iterator[None]:
    """For calibration and tests. It holds for all threads, since autograd runs backward passes on its own."""
    global _examiner
    before, _examiner = _examiner, examiner
    try:
        yield
    finally:
        _examiner = before
