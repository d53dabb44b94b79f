"""Where the user's own tables are kept, and how any file of ours is written."""

import os
from pathlib import Path


def user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "yolo11_fast"


def write_whole(path: Path, text: str) -> None:
    """A crash leaves the old file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.partial")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
