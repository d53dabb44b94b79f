"""The code that the loader stands in for, and whether a data set's is known."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from ultralytics.data import augment
from ultralytics.data import dataset as datasets
from ultralytics.data.build import InfiniteDataLoader
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import instance

from yolo11_fast.guard.compare import DISAGREED
from yolo11_fast.guard.recognise import Reading, Recogniser, Role
from yolo11_fast.guard.verdict import AGREES, Verdict, agrees, differs
from yolo11_fast.integration.loader import facts
from yolo11_fast.integration.loader.check import compare, made_up_datasets
from yolo11_fast.integration.loader.facts import Facts
from yolo11_fast.integration.loader.redrawing import Redrawing, redrawn
from yolo11_fast.integration.loader.stages import UnsupportedError, stages_of

TABLE = Path(__file__).with_name("known.json")
_CALL = ("__call__",)
_GEOMETRY = ("convert_bbox", "scale", "denormalize", "add_padding", "flipud", "fliplr", "clip", "concatenate")
_CONTAINER = ("__init__", "__len__", "__getitem__")
# By the role's name: its methods, and the trial that finds its facts.
_PIPELINE: dict[str, tuple[tuple[str, ...], Callable[[Any], dict[str, bool]] | None]] = {
    "Dataset": (("get_image_and_label", "collate_fn"), facts.of_dataset),
    "Instances": ((*_CONTAINER, *_GEOMETRY, "remove_zero_area_boxes"), facts.of_instances),
    "Bboxes": ((*_CONTAINER, "convert", "areas", "mul", "add"), None),
    "Compose": (_CALL, None),
    "Mosaic": (_CALL, None),
    "CopyPaste": (_CALL, facts.of_copy_paste),
    "LetterBox": (_CALL, facts.of_letterbox),
    "RandomPerspective": (_CALL, facts.of_warp),
    "MixUp": (_CALL, None),
    "CutMix": (_CALL, facts.of_cutmix),
    "Albumentations": (_CALL, None),
    "RandomHSV": (_CALL, facts.of_hsv),
    "RandomFlip": (_CALL, facts.of_flip),
    "Format": (_CALL, facts.of_format),
}


def _class_of(owner: Any) -> Any:
    return Reading.holder_of(owner)


def _owners(dataset: Any) -> list[tuple[str, Any]]:
    """Each object or class whose code makes a sample, with the name of its role."""
    names = "Compose Compose Mosaic CopyPaste LetterBox RandomPerspective MixUp CutMix Albumentations RandomHSV"
    stages = zip((*names.split(), "RandomFlip", "RandomFlip", "Format"), stages_of(dataset), strict=True)
    labels = [("Instances", datasets.Instances), ("Instances", augment.Instances), ("Bboxes", instance.Bboxes)]
    return [("Dataset", dataset), *((name, stage) for name, stage in stages if stage is not None), *labels]


def recognise_dataset(dataset: Any, recogniser: Recogniser) -> Facts:
    """Raises UnsupportedError unless all the code that makes a sample is known."""
    found: dict[str, Any] = {}
    for name, owner in _owners(dataset):
        if not (verdict := recogniser.recognise(PIPELINE[name], owner)):
            raise UnsupportedError(verdict)
        found |= verdict.facts
    return Facts(**{name: found[name] for name in Facts._fields if name in found})


def _examples(role: str, networks: Sequence[Any]) -> Iterator[Any]:
    return (owner for name, owner in _owners(next(made_up_datasets())) if name == role)


def _probe(role: str, owner: Any) -> Verdict:
    """Runs whole samples, with the code of `owner` in its place among the installed transforms."""
    found: dict[str, dict[str, Any]] = {}
    for dataset in made_up_datasets():
        for name, made_up in _owners(dataset):
            if name == role and not isinstance(owner, type):
                made_up.__class__ = _class_of(owner)
                vars(made_up).update({key: copy.copy(vars(owner)[key]) for key in vars(owner).keys() - vars(made_up)})
        found = found or {name: trial(one) for name, one in _owners(dataset) if (trial := _PIPELINE[name][1])}
        compare(dataset, Facts(**{name: fact for some in found.values() for name, fact in some.items()})).require()
    return agrees(**found.get(role, {}))


def _probe_indexing(owner: Any) -> Verdict:
    dataset = next(made_up_datasets())
    dataset.__class__ = _class_of(owner)
    drawn = next(redrawn(iter([[Redrawing(dataset)[index] for index in range(4)]]), dataset))
    return _agrees_if(drawn == list(range(4)), "choice of images")


def _probe_loader(owner: Any) -> Verdict:
    loader = _class_of(owner)(range(5), batch_size=2, collate_fn=list)
    first = next(iter(loader))
    rest = list(loader)
    loader.reset()
    return _agrees_if([first, *rest, *loader] == [[0, 1], [2, 3], [4], [0, 1], [0, 1], [2, 3], [4]], "order")


def _probe_sampler(owner: Any) -> Verdict:
    return _agrees_if(list(islice(_class_of(owner)([1, 2]), 5)) == [1, 2, 1, 2, 1], "order")


def _probe_preprocess(trainer: Any) -> Verdict:
    levels = torch.from_numpy(np.arange(768).astype(np.uint8)).view(1, 3, 16, 16)
    arguments = SimpleNamespace(multi_scale=0.0, compile=False)
    made_up = object.__new__(_class_of(trainer))
    vars(made_up).update(args=arguments, device=torch.device("cpu"))
    batch = made_up.preprocess_batch({"img": levels, "cls": torch.ones(1, 1)})
    is_plain = batch.keys() == {"img", "cls"} and torch.equal(batch["img"], levels / 255) and batch["cls"].item() == 1
    return _agrees_if(is_plain, "batch")


def _agrees_if(is_same: bool, what: str) -> Verdict:
    return AGREES if is_same else differs(f"{DISAGREED} in its {what}")


PIPELINE = {
    # Reading AVIF and HEIC files may install a plug-in, and all that it adds is a decoder.
    name: Role(name, "loader", TABLE, methods, partial(_probe, name), partial(_examples, name), ("_imread_pil",))
    for name, (methods, _) in _PIPELINE.items()
}
# Nobody need vouch for these two: indexing or a sampler that is not known runs as written, with ours beneath it.
INDEXING = Role(
    "Indexing",
    None,
    TABLE,
    ("__getitem__",),
    _probe_indexing,
    lambda _: [datasets.YOLODataset],
    ("get_image_and_label",),
)
LOADER = Role(
    "DataLoader",
    "loader",
    TABLE,
    ("__iter__", "__len__", "reset"),
    _probe_loader,
    lambda _: [InfiniteDataLoader],
    ("close", "_get_iterator"),
)
SAMPLER = Role(
    "Sampler", None, TABLE, ("__iter__",), _probe_sampler, lambda _: [InfiniteDataLoader(range(1)).batch_sampler]
)
PREPROCESS = Role("Preprocess", "loader", TABLE, ("preprocess_batch",), _probe_preprocess, lambda _: [DetectionTrainer])
