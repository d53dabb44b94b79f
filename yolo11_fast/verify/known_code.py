"""`yolo11-fast add-code`: tests a release or a fork against the twins, and adds it to a table of known code."""

import ast
import copy
import difflib
import gc
import importlib
import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click

from yolo11_fast import integration
from yolo11_fast.guard.isolate import on_cpu_twins
from yolo11_fast.guard.recognise import ROLES, Function, Reading, Role
from yolo11_fast.guard.table import Known, Table, read_table, user_table_path, write_table
from yolo11_fast.guard.verdict import AGREES, Verdict, attempt, unsupported

# Each source is imported in a process of its own. These are imported once, before the processes part.
_PRELOADED = [__name__, "cv2", "torchvision", "matplotlib.pyplot", "pandas", "scipy.ndimage", "requests", "psutil"]


class Finding(NamedTuple):
    """One set of functions that fills a role."""

    role: str
    table: Path
    owner: str
    fingerprint: str
    functions: dict[str, tuple[str, str]]  # By fingerprint: its name, and its text.
    verdict: Verdict | None  # None if this set has been tested before.


def all_roles() -> list[Role]:
    """A role is declared when its module is imported."""
    for module in pkgutil.walk_packages(integration.__path__, "yolo11_fast.integration.", onerror=lambda _: None):
        with suppress(ImportError):  # This release lacks what that feature needs.
            importlib.import_module(module.name)
    return list(ROLES.values())


def examine(
    source: Path | None, models: Sequence[str], only: str, tested: set[tuple[str, str]], scratch: str
) -> tuple[str, list[Finding]]:
    """Import `source` as Ultralytics, and return its version and what it has in each role."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_VERBOSE="false", YOLO_AUTOINSTALL="false")
    os.environ["YOLO_CONFIG_DIR"] = scratch  # Another release would reset the user's settings when it is imported.
    gc.disable()  # This process is short-lived.
    sys.path[:0] = [str(source)] if source else []
    ultralytics = importlib.import_module("ultralytics")
    networks = [ultralytics.YOLO(model).model for model in models]
    roles = [role for role in all_roles() if only in ("", role.name, role.table.parent.name)]
    return ultralytics.__version__, [finding for role in roles for finding in _findings(role, networks, tested)]


def _findings(role: Role, networks: Sequence[Any], tested: set[tuple[str, str]]) -> Iterator[Finding]:
    examples: list[Any] = []
    with on_cpu_twins():
        verdict = attempt(lambda: examples.extend(role.examples(networks)) or AGREES)  # type: ignore[func-returns-value]
    if not verdict:
        yield Finding(role.name, role.table, "its examples", "", {}, verdict)
    for holder, owner in {Reading.holder_of(owner): owner for owner in reversed(examples)}.items():
        reading = Reading(role, holder)
        functions = {key: (function.label, _text(function)) for key, function in reading.functions.items()}
        result = unsupported(reading.opaque[0]) if reading.opaque else None
        if functions and result is None and (role.name, reading.fingerprint) not in tested:
            result = role.test(owner)
            tested |= {(role.name, reading.fingerprint)} if result else set()
        yield Finding(role.name, role.table, holder.__name__, reading.fingerprint, functions, result)


def _text(function: Function) -> str:
    node = copy.deepcopy(function.source.node)
    node.body, node.returns = node.body[bool(ast.get_docstring(node)) :] or [ast.Pass()], None
    for argument in (part for part in ast.walk(node) if isinstance(part, ast.arg)):
        argument.annotation = None
    bindings = [f"# {name}: {value}" for name, value in sorted(function.bindings.items()) if value and value != name]
    return "\n".join([ast.unparse(node), *bindings])


class Review:
    """Gathers findings into tables, and shows each new function: whole, or as a change to the nearest one seen."""

    def __init__(self, shipped: bool, refused: Sequence[str]) -> None:
        self._shipped, self._refused = shipped, refused
        paths = [*Path(integration.__path__[0]).rglob("known.json"), *([] if shipped else [user_table_path()])]
        self.tables: dict[Path, Table] = {path: read_table(path) for path in paths}
        self._texts: dict[tuple[str, str], list[str]] = {}
        self._objections: set[tuple[str, str]] = set()
        self.added = 0

    def known(self, role: str, table: Path) -> list[Known]:
        """What is known of a role. Additions go into the last."""
        paths = [table] if self._shipped else [table, user_table_path()]
        return [self.tables.setdefault(path, {}).setdefault(role, Known()) for path in paths]

    def forget(self, only: str) -> None:
        for path in self._written():
            for role, known in self.tables[path].items():
                if only in ("", role, path.parent.name):
                    known.functions, known.tested = {}, {}

    def _written(self) -> list[Path]:
        return list(self.tables) if self._shipped else [user_table_path()]

    def take(self, finding: Finding, origin: str) -> None:
        *_, ours = tables = self.known(finding.role, finding.table)
        ours.refused |= {key: [origin, name] for key, (name, _) in finding.functions.items() if key in self._refused}
        verdict = finding.verdict
        if any(key in known.refused for known in tables for key in finding.functions):
            verdict = unsupported("one of its functions was refused")
        if verdict is not None and not verdict and (finding.role, finding.fingerprint) not in self._objections:
            self._objections.add((finding.role, finding.fingerprint))
            click.echo(f"{origin}, {finding.role}: {finding.owner} is not added, because {verdict}")
        if verdict:
            ours.tested[finding.fingerprint] = [origin, dict(verdict.facts)]
            self.added += 1
            click.secho(f"{origin}, {finding.role}: {finding.owner} agrees. {dict(verdict.facts) or ''}", bold=True)
        for key, (name, text) in finding.functions.items() if verdict or verdict is None else ():
            seen = self._texts.setdefault((finding.role, name.rpartition(".")[2]), [])
            if verdict and not any(key in known.functions for known in tables):
                ours.functions[key] = [origin, name]
                click.echo(f"New: {name}, {key}\n{_difference(text, seen)}\n")
            seen += [] if text in seen else [text]

    def save(self) -> list[Path]:
        for path in self._written():
            for known in self.tables[path].values():
                for key in known.functions.keys() & {*self._refused}:  # A set is used only if each function is known.
                    known.refused[key] = known.functions.pop(key)
            write_table(path, {role: known for role, known in self.tables[path].items() if known != Known()})
        return self._written()


def _difference(text: str, seen: list[str]) -> str:
    changes = [
        list(difflib.unified_diff(other.splitlines(), text.splitlines(), n=2, lineterm=""))[2:] for other in seen
    ]
    shortest = min([text.splitlines(), *filter(None, changes)], key=len)
    return "\n".join(shortest)


def _root(context: click.Context, parameter: click.Parameter, folders: Sequence[Path]) -> list[Path | None]:
    roots = [folder if (folder / "ultralytics" / "__init__.py").exists() else folder.parent for folder in folders]
    for root, folder in zip(roots, folders, strict=True):
        if root != folder and not (folder.name == "ultralytics" and (folder / "__init__.py").exists()):
            raise click.BadParameter(f"{folder} has no package named ultralytics")
    return [*roots] or [None]


@click.command("add-code")
@click.argument(
    "sources", nargs=-1, callback=_root, metavar="[FOLDER]...",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
)  # fmt: skip
@click.option("--model", "models", multiple=True, metavar="FILE", help="Also add this model's classes. Repeatable.")
@click.option("--only", default="", metavar="NAME", help="Only one role, or the roles of one folder, such as modules.")
@click.option("--refuse", "refused", multiple=True, metavar="FINGERPRINT", help="Never add this function. Repeatable.")
@click.option("--shipped", is_flag=True, help="Write the package's own tables, as a maintainer does.")
@click.option("--afresh", is_flag=True, help="First forget the table's roles that are being added, but not refusals.")
@click.option("--yes", is_flag=True, help="Save without asking.")
def add_code(
    sources: Sequence[Path | None],
    models: Sequence[str],
    only: str,
    refused: Sequence[str],
    shipped: bool,
    afresh: bool,
    yes: bool,
) -> None:
    """Add a newer Ultralytics or a fork to the known code, so that it is accelerated.

    Each FOLDER holds a package named ultralytics; the default is the installed one. Its code is imported and run.
    """
    context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    context.set_forkserver_preload(_PRELOADED)
    try:
        review = Review(shipped, refused)
        if afresh:
            review.forget(only)
        for source in sources:
            tested = {(role, key) for table in review.tables.values() for role in table for key in table[role].tested}
            with TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as process:
                version, findings = process.submit(examine, source, models, only, tested, scratch).result()
            if not findings:
                raise ValueError(f"--only: there is no role or folder named {only!r}")
            for finding in findings:
                review.take(
                    finding, version if source is None or source.name == version else f"{source.name} {version}"
                )
    except Exception as error:  # Importing someone's fork may fail in any way.
        raise click.ClickException(f"nothing was saved: {error}") from error
    if not (review.added or refused):
        click.echo("There is nothing to add.")
        return
    click.echo(
        "A test is only a sample. Read the new code above: it must not depend on an epoch, a counter, a global,\n"
        "a size or an attribute in any way that the old code did not, since the fused form will run in its place."
    )
    if yes or click.confirm("Add it?", abort=True):
        click.echo(f"Saved to {', '.join(map(str, review.save()))}.")
