"""What `report` tells: for each part of an object, whether it is accelerated, and if not, why."""

import logging

import torch
from torch.utils.weak import WeakIdKeyDictionary

logger = logging.getLogger("yolo11_fast")

# Kept beside the objects, because an attribute would be saved with them.
_notes = WeakIdKeyDictionary()


def note(owner: object, part: str, reason: str | None, *, loud: bool = False) -> None:
    """Record that `part` is accelerated (`reason` is None) or runs stock. `loud` also warns, once per change."""
    if torch.compiler.is_compiling():
        return
    notes = _notes.setdefault(owner, {})
    if loud and reason and notes.get(part) != reason:
        logger.warning("yolo11_fast: %s runs as stock, because %s", part, reason)
    notes[part] = reason


def notes_of(owner: object) -> dict[str, str | None]:
    return _notes.get(owner, {})


def share_notes(owner: object, keeper: object) -> None:
    """From now on, notes on the short-lived `owner` are kept with `keeper`."""
    kept = _notes.setdefault(keeper, {})
    kept.update(notes_of(owner))
    _notes[owner] = kept


def forget_notes(owner: object) -> None:
    _notes.pop(owner, None)
