"""Is a kernel right under every launch config that a calibration may choose?"""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from yolo11_fast.ops import dispatch
from yolo11_fast.verify.case import Case, observe
from yolo11_fast.verify.compare import check_case
from yolo11_kernels import choices

Answers = dict[choices.Question, Any]


def check_candidates(
    case: Case, dtype: torch.dtype, device: torch.device | str, *, only_last: bool = False
) -> Iterator[float]:
    """Yield the error ratio under each candidate but the modelled one. Raise AssertionError naming a wrong one.

    One choice changes at a time. Where it leads to new questions, their candidates are checked beneath it.
    """
    waiting: deque[Answers] = deque()
    asked: set[tuple[choices.Question, tuple[Any, ...]]] = set()

    def answer(answers: Answers, question: choices.Question, candidates: Sequence[Any]) -> Any:
        if question not in answers and (question, tuple(candidates)) not in asked:
            asked.add((question, tuple(candidates)))
            others = candidates[1:][-1:] if only_last else candidates[1:]
            waiting.extend(answers | {question: candidate} for candidate in others)
        return answers[question] if question in answers and answers[question] in candidates else candidates[0]

    with choices.answered_by(partial(answer, {})), dispatch.strict():
        observe(case.fused, case.inputs(dtype, device))
    while waiting:
        answers = waiting.popleft()
        try:
            with choices.answered_by(partial(answer, answers)):
                ratio = check_case(case, dtype, device)
        except AssertionError as error:
            chosen = ", ".join(f"{question.name}={candidate}" for question, candidate in answers.items())
            raise AssertionError(f"{error}, with {chosen}") from None
        yield ratio
