"""What `report` tells: the latest verdict on each part of an object."""

from torch.utils.weak import WeakIdKeyDictionary

from yolo11_fast.guard.verdict import Kind, Verdict, warn
from yolo11_fast.versions import is_compiling

# Kept beside the objects, because an attribute would be saved with them.
_notes = WeakIdKeyDictionary()


def note(owner: object, part: str, verdict: Verdict, *, loud: bool = False) -> None:
    """Note AGREES only once the part has run. A verdict that differs warns, and with `loud` an unsupported one."""
    if is_compiling():
        return
    notes = _notes.setdefault(owner, {})
    if (verdict.kind is Kind.DIFFERS or (loud and verdict.kind is Kind.UNSUPPORTED)) and notes.get(part) != verdict:
        warn(f"{part} runs as stock", verdict)
    notes[part] = verdict


def can_have_notes(owner: object) -> bool:
    """Not None or a dict of losses, for example, to which there can be no weak reference."""
    return bool(type(owner).__weakrefoffset__)


def notes_of(owner: object) -> dict[str, Verdict]:
    return _notes.get(owner, {}) if can_have_notes(owner) else {}


def share_notes(owner: object, keeper: object) -> None:
    """From now on, notes on `owner`, and on whatever shares them already, are kept with `keeper`."""
    kept, own = _notes.setdefault(keeper, {}), _notes.setdefault(owner, {})
    kept.update(own)
    for sharer in [sharer for sharer, notes in _notes.items() if notes is own]:
        _notes[sharer] = kept


def forget_notes(owner: object) -> None:
    _notes.pop(owner, None)
