"""Counts the floating-point operations of a launch from its compiled code, without computing it.

Only the instructions that decide branches run. So each loop makes its real number of trips, in every warp of every
block, and padding in a tile counts as work.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_uint64
from math import prod
from typing import NamedTuple

from virtual_gpu.ptx.program import BRANCH, EXIT, Instruction, Program, function_of, machine

BRINGS_DATA = re.compile(r"(?:^| )(ld(?!\.param)|ldmatrix|atom|mma|wgmma)\.")


class Flops(NamedTuple):
    total: int = 0
    # Some branch depends on what the kernel loads. Loads count as zeros, so loops over data may make too few trips.
    depends_on_data: bool = False


def _flops_per_lane(text: str) -> int:
    if found := re.search(r"\b(wg)?mma\S*\.m(\d+)n(\d+)k(\d+)", text):
        return 2 * prod(map(int, found.groups()[1:])) // (128 if found[1] else 32)
    if found := re.search(r"\b(fma|add|sub|mul)\S*\.b?f(?:16|32|64)(x2)?\s", text):
        return (2 if found[1] == "fma" else 1) * (2 if found[2] else 1)
    return 0


def _deciding(instructions: Sequence[Instruction], flops: Sequence[int], loads: Sequence[bool]) -> set[int]:
    """The instructions whose results can reach the guard of a branch or of an instruction that counts."""
    writers = defaultdict(list)
    for instruction in instructions:
        for result in range(instruction.results):
            writers[instruction.operands[result]].append(instruction)
    wanted = [each.guard for each in instructions if each.role in (BRANCH, EXIT) or flops[each.index]]
    found = set()
    while wanted:
        for writer in writers.pop(wanted.pop(), ()):
            found.add(writer.index)
            wanted += [writer.guard, *([] if loads[writer.index] else writer.operands[writer.results : writer.count])]
    return found


class FlopCounter:
    def __init__(self, program: Program) -> None:
        flops = [_flops_per_lane(statement.text) for statement in program.statements]
        loads = [bool(BRINGS_DATA.search(statement.text)) for statement in program.statements]
        deciding = _deciding(list(program.instructions), flops, loads)
        targets = {each.detail for each in program.instructions if each.role == BRANCH}
        self._depends_on_data, places = False, {}
        kept: list[Instruction] = []
        counter = None  # One for each straight stretch of code.
        for index, original in enumerate(program.instructions):
            places[index] = len(kept)
            instruction = Instruction.from_buffer_copy(original)
            if index in targets or instruction.role in (BRANCH, EXIT):
                counter = None
            if flops[index] and counter is not None and instruction.guard < 0:
                counter.detail += flops[index]
            elif flops[index]:
                guard = {"guard": instruction.guard, "guard_value": instruction.guard_value}
                kept.append(Instruction(function_of("count_flops"), detail=flops[index], **guard))
                counter = kept[-1] if instruction.guard < 0 else counter
            if index in deciding and loads[index]:
                instruction.execute, self._depends_on_data = function_of("load_zero"), True
            if index in deciding or instruction.role in (BRANCH, EXIT):
                kept.append(instruction)
        for instruction in kept:
            if instruction.role == BRANCH:
                instruction.detail = places[instruction.detail]
        self._whole, self._skeleton = program, copy.copy(program)  # The whole program owns the operands' memory.
        self._skeleton.instructions = (Instruction * len(kept))(*kept)

    def count(self, grid: Sequence[int], warps: int, parameters: list[int]) -> Flops:
        total = c_uint64.in_dll(machine(), "counted_flops")
        total.value = 0
        self._skeleton.run(grid, warps, 0, parameters, [])
        return Flops(total.value, self._depends_on_data)
