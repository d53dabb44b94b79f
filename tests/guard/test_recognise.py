"""Code is known by what it does now, whatever its file says and however it is written down."""

import ast
import functools
import importlib.util
import json
import linecache
import math
from itertools import count
from types import ModuleType

import pytest
import torch

from yolo11_fast.guard.recognise import ROLES, Reading, Recogniser, Role
from yolo11_fast.guard.table import Known, read_table, write_table
from yolo11_fast.guard.verdict import Kind, agrees, differs

STOCK = """
import functools
import math
import torch

GAIN, SIZES = 2.0, [1, 2]

def helper(value, power=2):
    total = sum(value * size for size in SIZES)
    return math.sqrt(total) ** power

def bounded(limit):
    def bound(self, value):
        return min(value, limit)
    return bound

class Base:
    def run(self, x):
        return helper(x) * GAIN

class Job(Base):
    offset = 1.0
    bound = bounded(100)

    @property
    def shift(self):
        return self.offset

    @torch.no_grad()
    def run(self, x):
        y = super().run(x) + self.shift
        assert y > 0, f"{y:>{x}} is small"
        return self.bound(y)
"""
_names = count()


@pytest.fixture
def load(tmp_path):
    def load(*edits):
        text, path = STOCK, tmp_path / f"fork{next(_names)}.py"
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


@pytest.fixture
def probed():
    return []


@pytest.fixture
def role(load, tmp_path, probed):
    def probe(job):
        probed.append(job)
        return agrees(tried=(3,)) if math.isclose(job.run(3), 19) else differs("its result is another")

    role = Role("job", "loss", tmp_path / "known.json", ("run",), probe, lambda _: [])
    teach(role, load().Job, taught=True)
    yield role
    del ROLES["job"]


def teach(role, kind, path=None, **facts):
    path, reading = path or role.table, Reading(role, kind)
    known = read_table(path).get(role.name, Known())
    known.functions |= {key: ["test", function.label] for key, function in reading.functions.items()}
    known.tested[reading.fingerprint] = ["test", facts]
    write_table(path, {role.name: known})


def verdict_on(role, module, **options):
    return Recogniser(**options).recognise(role, module.Job())


def test_fingerprints_are_the_same_on_every_python_and_in_every_release(role, load):
    """Users keep tables. To change this value is to change their format."""
    assert Reading(role, load().Job).fingerprint == "a0d807cac70f89f8"


def test_a_pasted_copy_is_known_with_its_facts_and_without_a_probe(role, load, probed):
    pasted = load(
        *("import functools", "# Another header.\n\n\nimport functools"),
        *("(value, power=2):", '(v: float, power: int = 2) -> torch.Tensor:\n    """Other words."""'),
        *(
            "total = sum(value * size for size in SIZES)",
            "t: float = sum(\n        v * s  # Why.\n        for s in SIZES)",
        ),
        *("sqrt(total)", "sqrt(t)", "run(self, x):\n        return helper(x)", "run(me, z):\n        return helper(z)"),
    )
    assert verdict_on(role, pasted).facts == {"taught": True, "reads": {"offset", "shift", "bound"}}
    assert not probed


WRAPPED = "\n\nstock = helper\n@functools.wraps(stock)\ndef helper(*args):\n    return stock(*args)\n\ndef bounded"
EDITS = {
    "a constant": ("y > 0", "y > 0.0", "Job.run"),
    "an operator in a helper": ("value * size", "value + size", "helper"),
    "a variable for another": ("sqrt(total)", "sqrt(value)", "helper"),
    "a default": ("power=2", "power=3", "helper"),
    "a keyword's name": ("power", "exponent", "helper"),
    "a global's value": ("= 2.0,", "= 2.5,", "Base.run"),
    "a global list": ("[1, 2]", "[1, 2, 0]", "helper"),
    "a global that shadows a builtin": ("GAIN, SIZES =", "sum = max\nGAIN, SIZES =", "helper"),
    "another module by the same name": ("import math", "import cmath as math", "helper"),
    "a closure": ("bounded(100)", "bounded(101)", "bound"),
    "a property": ("return self.offset", "return self.offset * 1", "Job.shift"),
    "a decorator less": ("    @torch.no_grad()\n", "", "Job.run"),
    "a wrapper that hides behind wraps": ("\n\ndef bounded", WRAPPED, "helper"),
    "a library's wrapper": ("@torch.no_grad()", "@torch.autocast('cpu')", "run"),
    "a partial": ("\ndef bounded", "\nhelper = functools.partial(helper)\ndef bounded", "Base.run"),
    "a lambda": ("bounded(100)", "lambda self, value: min(value, 100)", "bound"),
}


@pytest.mark.parametrize(("old", "new", "named"), EDITS.values(), ids=EDITS)
def test_an_edit_is_unknown_though_it_may_agree_on_the_sample(old, new, named, role, load, probed):
    verdict = verdict_on(role, load(old, new))
    assert verdict.kind is Kind.UNSUPPORTED and named in verdict.cause and 'trust=["loss"]' in verdict.remedy
    assert not probed


LATER = {
    "method": lambda patch, fork, job: patch.setattr(fork.Job, "run", lambda self, x: 19),
    "base's method": lambda patch, fork, job: patch.setattr(fork.Base, "run", lambda self, x: 18),
    "instance's method": lambda patch, fork, job: patch.setitem(vars(job), "bound", abs),
    "helper": lambda patch, fork, job: patch.setattr(fork, "helper", lambda x: 9),
    "global": lambda patch, fork, job: patch.setattr(fork, "GAIN", 3.0),
    "new global": lambda patch, fork, job: patch.setattr(fork, "min", max, raising=False),
    "library's function": lambda patch, fork, job: patch.setattr(math, "sqrt", lambda x: x**0.5),
    "wrapper of it": lambda patch, fork, job: patch.setattr(math, "sqrt", functools.wraps(math.sqrt)(lambda x: x**0.5)),
    "code": lambda patch, fork, job: patch.setattr(fork.helper, "__code__", (lambda x, power: 9).__code__),
    "defaults": lambda patch, fork, job: patch.setattr(fork.helper, "__defaults__", (3,)),
    "cell": lambda patch, fork, job: patch.setattr(fork.Job.bound.__closure__[0], "cell_contents", 5),
}


@pytest.mark.parametrize("edit", LATER.values(), ids=LATER)
def test_an_edit_at_any_time_is_noticed_and_so_is_its_undoing(edit, role, load):
    fork, recogniser = load(), Recogniser()
    job = fork.Job()
    assert recogniser.recognise(role, job)
    with pytest.MonkeyPatch.context() as patch:
        edit(patch, fork, job)
        assert not recogniser.recognise(role, job)
    assert recogniser.recognise(role, job)


def test_a_list_that_is_changed_in_place_is_noticed_and_a_setting_is_left_to_the_swap(role, load):
    fork, recogniser = load(), Recogniser()
    fork.Job.offset = 5.0
    assert recogniser.recognise(role, fork.Job())
    fork.SIZES.append(0)
    assert not recogniser.recognise(role, fork.Job())


def test_only_the_running_code_counts_and_not_its_file(role, load, tmp_path):
    edited, moved, gone = load("value * size", "size * value"), load(), load()
    (tmp_path / edited.__file__).write_text(STOCK)
    (tmp_path / moved.__file__).write_text("def added():\n    pass\n" + STOCK)
    (tmp_path / gone.__file__).unlink()
    assert "helper is a lambda, or its source is gone or has changed" in verdict_on(role, edited).cause
    assert verdict_on(role, moved)
    assert "source is gone" in verdict_on(role, gone).cause


def test_a_class_or_a_module_can_fill_a_role_but_not_one_that_imports_as_it_runs(role, load):
    assert Recogniser().recognise(role, load().Job)
    importing = load("    total =", "    from tests import support\n    total =")
    teach(role, importing.Job)
    assert verdict_on(role, importing).cause == "helper imports tests as it runs, which is not followed"


def test_a_notebook_cell_is_known(role, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (len(STOCK), None, STOCK.splitlines(True), "<cell>"))
    notebook = ModuleType("__main__")
    for statement in ast.parse(STOCK).body:
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), vars(notebook))
    assert verdict_on(role, notebook)


def test_known_functions_that_were_never_tested_together_are_probed_once(role, load, probed):
    first, second = ("value * size", "size * value"), ("helper(x) * GAIN", "GAIN * helper(x)")
    teach(role, load(*first).Job), teach(role, load(*second).Job)
    job, recogniser = load(*first, *second).Job(), Recogniser()
    assert recogniser.recognise(role, job, probing=False).kind is Kind.UNCHECKED
    assert [recogniser.recognise(role, job).facts["tried"] for _ in range(2)] == [[3], [3]]
    assert probed == [job]


def test_for_a_trusted_part_the_probe_alone_decides(role, load):
    assert verdict_on(role, load("bounded(100)", "lambda self, value: value"), trust={"loss"})
    assert verdict_on(role, load("power=2", "power=3"), trust={"loss"}).kind is Kind.DIFFERS
    assert verdict_on(role, load("return self.offset", "return self.absent"), trust={"loss"}).kind is Kind.UNCHECKED
    assert verdict_on(role, load("y > 0", "y > 1"), trust={"norm"}).kind is Kind.UNSUPPORTED


def test_a_replaced_method_of_a_library_is_noticed(load, tmp_path, monkeypatch):
    role = Role("job", None, tmp_path / "known.json", ("run",), None, None, library=((torch.nn.SiLU, "forward"),))
    del ROLES["job"]
    teach(role, (fork := load()).Job)
    for owner, name in ((torch.nn.SiLU, "forward"), (torch.nn.functional, "silu")):
        with monkeypatch.context() as patch:
            assert verdict_on(role, fork)
            patch.setattr(owner, name, lambda *args, **kwargs: 0)
            assert verdict_on(role, fork).cause.endswith(f"{name} has been replaced")


def test_the_users_table_adds_to_the_packages(role, load, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO11_FAST_KNOWN_CODE", str(tmp_path / "mine.json"))
    teach(role, (fork := load("y > 0", "y >= 0")).Job, tmp_path / "mine.json")
    assert verdict_on(role, fork) and verdict_on(role, load())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 1, "roles": {"jo', "is damaged"),
        (b"\xff\x00\x01", "is damaged"),
        (b"[]", "is damaged"),
        (json.dumps({"format": 1, "roles": {"job": {"tested": {"ab": ["fork", 3]}}}}).encode(), "is damaged"),
        (b'{"format": 2, "roles": 0}', "has format 2, and this release of yolo11_fast reads format 1"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_by_name(content, message, role, load, tmp_path, monkeypatch, caplog):
    (path := tmp_path / "mine.json").write_bytes(content)
    monkeypatch.setenv("YOLO11_FAST_KNOWN_CODE", str(path))
    assert verdict_on(role, load()) and not verdict_on(role, load("y > 0", "y >= 0"))
    assert caplog.text.count(f"{path} {message}") == 1
