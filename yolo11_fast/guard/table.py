"""Tables of known code. They hold fingerprints and facts, and no code."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from yolo11_fast.files import user_folder, write_whole
from yolo11_fast.guard.verdict import unsupported, warn

FORMAT = 1  # It covers the way in which fingerprints are taken, too.


@dataclass
class Known:
    """What a table says of one role. Each entry begins with the release or fork in which it was first found."""

    functions: dict[str, list[str]] = field(default_factory=dict)  # By fingerprint: where, and the function's name.
    tested: dict[str, list[Any]] = field(default_factory=dict)  # By the fingerprint of a whole set: where, and facts.
    refused: dict[str, list[str]] = field(default_factory=dict)  # Functions that passed the test, but not the reading.


Table = dict[str, Known]  # By the role's name.


def user_table_path() -> Path:
    return Path(os.environ.get("YOLO11_FAST_KNOWN_CODE") or user_folder() / "known.json")


def read_table(path: Path) -> Table:
    """Empty if there is no such file. Raises ValueError for one that cannot be used."""
    try:
        content = json.loads(path.read_bytes())
        if (found := content["format"]) == FORMAT:
            table = {name: Known(**known) for name, known in content["roles"].items()}
            for known in table.values():
                for entries, kind in ((known.functions, str), (known.tested, dict), (known.refused, str)):
                    if not all(isinstance(detail, kind) for _, detail in entries.values()):
                        raise TypeError("an entry has the wrong type")
            return table
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or is no table of known code ({error})") from None
    raise ValueError(f"{path} has format {found!r}, and this release of yolo11_fast reads format {FORMAT}")


def write_table(path: Path, table: Table) -> None:
    """One entry a line, so that a review shows what was added."""
    text = json.dumps({"format": FORMAT, "roles": {name: asdict(table[name]) for name in sorted(table)}}, indent=1)
    write_whole(path, re.sub(r"\n {5,}|\n {4}(?=\])", "", text) + "\n")
    known_code.cache_clear()


@lru_cache
def known_code(path: Path) -> Table:
    """Without a table, code just runs as written. So a damaged one costs a warning and speed, and never the run."""
    try:
        return read_table(path)
    except ValueError as error:
        warn("a table of known code is ignored", unsupported(str(error), "Delete it, and run `yolo11-fast add-code`."))
        return {}
