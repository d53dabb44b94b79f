"""Decodes a kernel's PTX into the instructions of machine.h, and launches it."""

import ctypes
import re
import struct
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from virtual_gpu import Fault
from virtual_gpu.build import machine_library
from virtual_gpu.ordering import Access

UNSIGNED, SIGNED, FLOAT, BFLOAT, TF32 = range(5)
ARITHMETIC, MEMORY, COLLECTIVE, BRANCH, BARRIER, EXIT = range(6)
LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8

SPECIAL_REGISTERS = ["%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%ctaid.z"]  # The machine fills these.
LAUNCH_REGISTERS = ["%nctaid.x", "%nctaid.y", "%nctaid.z", "%ntid.x"]
KINDS = {"b": UNSIGNED, "u": UNSIGNED, "s": SIGNED, "f": FLOAT, "bf": BFLOAT, "tf": TF32}
_ORDERED = {"eq": EQUAL, "ne": LESS | GREATER, "lt": LESS, "le": LESS | EQUAL, "gt": GREATER, "ge": GREATER | EQUAL}
COMPARISONS = _ORDERED | {f"{name}u": outcomes | UNORDERED for name, outcomes in _ORDERED.items()}
COMPARISONS |= {"nan": UNORDERED, "num": LESS | EQUAL | GREATER}
# Modifiers that change nothing here: hints, defaults, and what the operands' sizes tell as well.
IGNORED = re.compile(
    r"rn|rna|lo|approx|uni|sync|aligned|relaxed|release|volatile|cta|gpu|sys|local|nc|ca|cg|cs|cv|wb|wt|L[12]::.*"
    r"|row|col|[vx][124]|m8n8|m16n8k\d+|m64n\d+k\d+"
)
NO_EFFECT = ("fence", "membar", "createpolicy", "wgmma.fence", "wgmma.commit_group", "wgmma.wait_group", "bar.warp")
LONG_NAMES = ("cp.async.commit_group", "cp.async.wait_group", "cp.async", "wgmma.mma_async")
SYNONYMS = {"red": "atom", "cvta": "mov"}
ROLES = dict.fromkeys(["ld", "st", "atom", "cp_async", "unsupported"], MEMORY)
ROLES |= dict.fromkeys(["shfl", "redux", "vote", "ldmatrix", "stmatrix", "mma", "wgmma_mma_async"], COLLECTIVE)
WITHOUT_RESULT = ("st", "red", "stmatrix", "cp.async", "cp.async.commit_group", "cp.async.wait_group")


class Type(ctypes.Structure):
    _fields_ = [("kind", c_int), ("bits", c_int), ("count", c_int)]


class Instruction(ctypes.Structure):
    _fields_ = [
        ("execute", c_void_p),
        ("operands", POINTER(c_int)),
        ("modifiers", c_uint64),
        *[(name, c_int) for name in ("index", "role", "guard", "guard_value", "results", "count")],
        ("sizes", c_int * 3),
        ("offsets", c_int * 2),
        ("detail", c_int),
        ("type", Type),
        ("source", Type),
    ]


@cache
def machine() -> ctypes.CDLL:
    library = ctypes.CDLL(machine_library())
    library.launch.restype, library.touched_runs.restype = c_char_p, ctypes.c_int64
    return library


def function_of(name: str) -> int | None:
    return ctypes.cast(getattr(machine(), f"op_{name}", 0), c_void_p).value


def _type(word: str) -> Type | None:
    if word == "pred":
        return Type(UNSIGNED, 1, 1)
    found = re.fullmatch(r"(b|u|s|f|bf|tf)(8|16|32|64)(x2)?", word)
    return Type(KINDS[found[1]], int(found[2]), 2 if found[3] else 1) if found else None


def _function_name(name: str, words: list[str], types: list[Type]) -> str:
    name = SYNONYMS.get(name, name).replace(".", "_")
    if name in ("mma", "wgmma_mma_async"):
        return name if (types[0].kind, types[0].bits) == (FLOAT, 32) and types[1].kind >= FLOAT else "unsupported"
    if name in ("atom", "redux") and (types[0].count > 1 or (types[0].kind >= FLOAT and "add" not in words)):
        return "unsupported"
    if name == "setp" and {"and", "or", "xor", "hi"} & set(words):
        return "unsupported"
    if name in ROLES or name in ("mov", "selp") or not types:
        return name
    if any(each.kind >= FLOAT for each in types):
        return f"{name}_real"
    if "sat" in words:
        return "unsupported"
    return f"{name}_16x2" if types[0].count > 1 else f"{name}_hi" if "hi" in words else name


@cache
def _decode(opcode: str) -> tuple[Instruction, bool]:
    """An instruction without operands, and whether its first operand is a result."""
    if opcode.startswith(NO_EFFECT):
        return Instruction(function_of("nothing")), False
    for start, role in (("bra", BRANCH), ("bar.sync", BARRIER), ("barrier.sync", BARRIER), ("ret", EXIT)):
        if opcode.startswith(start):
            return Instruction(role=role), False
    name = next((long for long in LONG_NAMES if opcode.startswith(long)), opcode.partition(".")[0])
    words = opcode[len(name) :].replace("::cta", "").split(".")[1:]
    types = [found for word in words if (found := _type(word))]
    function = _function_name(name, words, types)
    instruction = Instruction(role=ROLES.get(function, ARITHMETIC))
    if types:
        instruction.type, instruction.source = types[0], types[:2][-1]
    modifier_names = (c_char_p.in_dll(machine(), "modifier_names").value or b"").decode().split()
    for word in words:
        if word in modifier_names:
            instruction.modifiers |= 1 << modifier_names.index(word)
        elif word in COMPARISONS:
            instruction.detail = COMPARISONS[word]
        elif not (_type(word) or IGNORED.fullmatch(word)):
            function = "unsupported"
    instruction.execute = function_of(function) or function_of("unsupported")
    return instruction, name not in WITHOUT_RESULT


class Statement(NamedTuple):
    text: str
    source_line: str


def _statements(body: str, files: dict[str, str]) -> Iterator[Statement]:
    """Instructions, and labels with their colon."""
    source_line, unfinished = "", ""
    for line in body.splitlines():
        line = line.partition("//")[0].strip()
        if found := re.match(r"\.loc\s+(\d+) (\d+)", line):
            source_line = f"{files.get(found[1])}:{found[2]}"
        elif re.fullmatch(r"[$\w]+:", line):
            yield Statement(line, source_line)
        else:
            *finished, unfinished = f"{unfinished} {line}".split(";")
            for text in finished:
                if (text := text.lstrip("{} \t")) and not text.startswith("."):
                    yield Statement(" ".join(text.split()), source_line)


class Program:
    def __init__(self, name: str, ptx: str) -> None:
        self._name = name
        head, body = re.findall(r"\.entry[^(]*\((.*?)\)[^{]*\{(.*?)// -- End function", ptx, re.DOTALL)[0]
        parameters = re.findall(r"\w+_param_\d+", head)
        self._parameter_count = len(parameters)
        # Shared memory, the stack and the parameters each have addresses from zero.
        self._symbols = {"global_smem": 0, "__local_depot0": 0} | {name: 8 * i for i, name in enumerate(parameters)}
        self._variables = set(re.findall(r"(?m)^\.(?:global|const) .*?(\w+)(?:\[\d*\])?(?: =.*)?;", ptx))
        self._registers = {name: number for number, name in enumerate(SPECIAL_REGISTERS + LAUNCH_REGISTERS)}
        self._constants = [(self._registers[name], 0) for name in LAUNCH_REGISTERS]
        self.statements: list[Statement] = []
        self._labels: dict[str, int] = {}
        for statement in _statements(body, dict(re.findall(r'\.file\s+(\d+) "(?:.*/)?(.*?)"', ptx))):
            if statement.text.endswith(":"):
                self._labels[statement.text[:-1]] = len(self.statements)
            else:
                self.statements.append(statement)
        self.statements.append(Statement("ret", ""))
        self.instructions = (Instruction * len(self.statements))()
        for index, statement in enumerate(self.statements):
            self.instructions[index] = self._assemble(index, statement.text)
        self._constant_table = np.array(self._constants, np.uint64)

    def _register(self, name: str) -> int:
        if name not in self._registers:
            symbol, _, offset = name.partition("+")
            if symbol in self._symbols:
                value = self._symbols[symbol] + int(offset or "0", 0)
            elif re.match(r"0[fFdD]", name):
                value = int(name[2:], 16)
            elif re.fullmatch(r"-?\d+\.\d*", name):  # Only hand-written float32 code has these.
                value = int.from_bytes(struct.pack("f", float(name)), "little")
            elif re.match(r"-?\d", name):
                value = int(name.rstrip("U"), 0)
            elif re.fullmatch(r"%[a-z]{1,2}\d+|%SPL?|[A-Za-z_]\w*", name) and name not in self._variables:
                value = None
            else:
                raise NotImplementedError(name)
            if value is not None:
                self._constants.append((len(self._registers), value % 2**64))
            self._registers[name] = len(self._registers)
        return self._registers[name]

    def _assemble(self, index: int, text: str) -> Instruction:
        negated, guard, opcode, rest = re.findall(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", text)[0]
        template, has_result = _decode(opcode)
        instruction = Instruction.from_buffer_copy(template)
        instruction.index, instruction.guard_value = index, not negated
        instruction.guard = self._register(guard) if guard else -1
        if instruction.role == BRANCH:
            instruction.detail = self._labels[rest]
            return instruction
        operands, offsets = [], []
        for operand in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest):
            if operand[0] == "[":
                operand, _, offset = operand[1:-1].replace(" ", "").partition("+")
                offsets.append(int(offset or "0", 0))
            operands.append(re.findall(r"[^{},|\s]+", operand))
        try:
            numbers = [self._register(name) for operand in operands for name in operand]
        except NotImplementedError:  # A fault only if it is reached, which the code of a failed assertion seldom is.
            instruction.execute, instruction.role = function_of("unsupported"), MEMORY
            return instruction
        instruction.operands, instruction.count = (c_int * len(numbers))(*numbers), len(numbers)
        instruction.results = len(operands[0]) if has_result and operands else 0
        instruction.sizes, instruction.offsets = tuple(map(len, operands[:3])), tuple(offsets)
        return instruction

    def run(
        self, grid: Sequence[int], warps: int, shared: int, parameters: list[int], regions: list[tuple[int, int]]
    ) -> list[Access]:
        """`regions` are the ranges of addresses that the kernel may touch. Returns what it did touch."""
        self._constant_table[: len(LAUNCH_REGISTERS), 1] = (*grid, 32 * warps)
        problem = machine().launch(
            self.instructions,
            len(self._registers),
            c_void_p(self._constant_table.ctypes.data),
            len(self._constant_table),
            (c_uint32 * 3)(*grid),
            warps,
            shared,
            (c_uint64 * self._parameter_count)(*parameters),  # Triton's own scratch pointers, at the end, stay null.
            (c_uint64 * (2 * len(regions)))(*chain.from_iterable(regions)),
            len(regions),
        )
        if problem:
            indices = (c_int * 2).in_dll(machine(), "fault_indices")
            places = [self.statements[index] for index in indices if index >= 0]
            where = " and ".join(f"{place.source_line} ({place.text[:80]})" for place in places)
            raise Fault(f"{self._name}: {problem.decode()}, at {where}")
        touched = (_touched(region, writes) for region in range(len(regions)) for writes in (False, True))
        return [access for access in touched if access]


def set_switch(name: str, on: bool) -> None:
    """One of the machine's `runs_backwards` and `counts_requests`."""
    c_bool.in_dll(machine(), name).value = on


def requested_bytes() -> tuple[int, int]:
    """What the last launch loaded from global memory and stored to it, under `counts_requests`."""
    loaded, stored = (c_uint64 * 2).in_dll(machine(), "requested_bytes")
    return loaded, stored


def _touched(region: int, writes: bool) -> Access | None:
    address = c_void_p()
    if not (count := machine().touched_runs(region, writes, ctypes.byref(address))):
        return None
    runs = np.frombuffer(ctypes.string_at(address, 16 * count), np.int64).reshape(-1, 2)
    return Access(int(runs[0, 0]), int(runs[-1, 1]), writes, lambda: runs)
