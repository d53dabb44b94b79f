"""Whether a criterion's method and the parts that it calls are known code, and the probe that adds code to a table."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from yolo11_fast.guard import compare
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import Declined, Verdict, agrees, attempt, unchecked
from yolo11_fast.guard.watch import MISSING
from yolo11_fast.integration.criterion.assigner import EarliestTies, require_plain_ranking
from yolo11_fast.integration.criterion.capture import Batch
from yolo11_fast.integration.criterion.check import observe
from yolo11_fast.integration.criterion.examples import criteria_of, stock_criterion
from yolo11_fast.integration.criterion.families import FAMILIES, Detection, family_of
from yolo11_fast.integration.criterion.families.detection import Outputs
from yolo11_fast.integration.criterion.parts import (
    TABLE,
    Facts,
    branch_losses,
    known_facts,
    part_at,
    read_code,
    replica_of,
    require,
    require_bare,
)
from yolo11_fast.integration.criterion.samples import ALL, IMAGES, LONE, SMALLEST, sample_labels, sample_logits
from yolo11_fast.integration.modules.logits import ByLevel
from yolo11_fast.integration.plan import Plan
from yolo11_fast.reference.detection_loss import label_corners
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, Labels
from yolo11_fast.reference.dfl_decode import anchor_grid

# The methods that the fused loss can stand in for. Ultralytics 8.4 has the first two, which take a dict of logits: the
# whole loss, and the three terms that masks and keypoints build on. 8.3 has the last, which takes a list of maps.
LOSS, TERMS, CALL = "loss", "get_assigned_targets_and_loss", "__call__"
# With these no gain hides a term, or passes for another.
_GAINS = {"box": 1.7, "cls": 0.3, "dfl": 2.9, "pose": 1.3, "kobj": 0.7, "angle": 2.3}


def whole_method(criterion: Any) -> str:
    return LOSS if hasattr(criterion, TERMS) else CALL


def _family(criterion: Any, method: str) -> type[Detection]:
    return Detection if method == TERMS else family_of(criterion)


def read_loss(criterion: Any, method: str, plan: Plan) -> Detection:
    """The fused form of a method, with the settings of this moment. Raises `Declined` if there is none."""
    require_plain_ranking(criterion.assigner)
    family, reads = _family(criterion, method), set()
    facts: dict[str, Any] = {}
    owners = [(PARTS[path], path, part_at(criterion, path)) for path in family.parts]
    for role, path, owner in (*owners, (METHODS[method], "", criterion)):
        if owner is not None:  # With one bin there is no loss of bins.
            require(owner is not MISSING, f"it has no {path}")
            require_bare(path, owner if path else None)
            facts.update(known := known_facts(plan, role, owner))
            reads |= known["reads"]
    return family(criterion, facts | {"reads": reads}, plan)


def fused_result(loss: Detection, method: str, outputs: Outputs, batch: Batch) -> tuple[Any, Tensor]:
    """What the criterion's `method` returns, and the label errors."""
    result = loss.loss(outputs, batch)
    if method != TERMS:
        return loss.result(result, len(result.assigned)), result.label_errors
    assignment = _assignment(result, Labels.of(batch), outputs.branches[0].levels()[0], loss.strides)
    return (assignment, result.terms, loss.items(result.terms)), result.label_errors


def _assignment(loss: DetectionLoss, labels: Labels, levels: list[Tensor], strides: tuple[float, ...]) -> tuple:
    """Which anchors are assigned, their label's place in its image and its corners, and the anchors' grid."""
    count, device = len(labels.images), labels.images.device
    images, order = labels.images.sort(stable=True)
    places = torch.arange(count, device=device) - torch.searchsorted(images, images)
    places = places.new_zeros(count + 1).scatter_(0, order, places)
    corners = label_corners(labels.boxes.float(), *(side * strides[0] for side in levels[0].shape[:1:-1]))
    # As in stock, an anchor without a label gets its image's first, or zeros if there is none.
    wanted = torch.arange(len(loss.assigned), device=device).to(images.dtype)
    starts, ends = torch.searchsorted(images, wanted), torch.searchsorted(images, wanted, right=True)
    firsts = functional.pad(order, (0, 1))[starts].where(ends > starts, count)
    rows = loss.assigned.where(loss.assigned >= 0, firsts[:, None])
    centres, scales = anchor_grid([level.shape[2:] for level in levels], strides, levels[0])
    corners = functional.pad(corners, (0, 0, 0, 1))
    return loss.assigned >= 0, places[rows], corners[rows], centres.T.contiguous(), scales[:, None]


class _Sample:
    """One call of a copy of the criterion, which is run as stock once and then beside any number of variants."""

    def __init__(self, criterion: Any, method: str, rows: slice, settings: Facts, *, one_bin: bool = False) -> None:
        self.criterion, self.method = (criterion := replica_of(criterion)), method
        self.family = family = _family(criterion, method)
        vars(criterion.hyp).update(_GAINS)
        vars(criterion).update(settings, class_weights=torch.rand(1, 1, criterion.nc) + 0.5)
        if one_bin:
            vars(criterion).update(reg_max=1, use_dfl=False, no=criterion.nc + 4)
            criterion.bbox_loss.dfl_loss = None
        shape = tuple(map(float, criterion.stride)), criterion.nc, criterion.reg_max
        has_auxiliary = method == CALL and family is Detection and hasattr(criterion, "assigner_aux") and rows == ALL
        branches = [sample_logits(*shape, seed) for seed in (0, 5)[: 1 + has_auxiliary]]
        self.inputs = branches, family.sample_extras(criterion, branches[0].boxes)
        self.batch = family.sample_batch(criterion, sample_labels(criterion.nc, rows=rows), IMAGES, {})
        with EarliestTies():
            self.expected = observe(self._stock, self.inputs)

    def _preds(self, inputs: Any) -> Any:
        branches, extras = inputs
        named = dict(zip(self.family.output_names, extras, strict=True))
        features = [level.detach() for level in branches[0].boxes]
        return ByLevel(branches, named, features, by_name=self.method != CALL).as_stock()

    def _stock(self, inputs: Any) -> Any:
        result = getattr(self.criterion, self.method)(self._preds(inputs), self.batch)
        self.form = {"summed": result[-2].ndim == 0, "terms": len(result[-1])}
        return result

    def compare(self, facts: Facts, plan: Plan) -> Verdict:
        loss = self.family(self.criterion, {**facts, **self.form}, plan)

        def fused(inputs: Any) -> Any:
            outputs = loss.read_outputs(self._preds(inputs), self.method != CALL)
            return fused_result(loss, self.method, outputs, loss.entries(self.batch))[0]

        return compare.close(observe(fused, self.inputs), self.expected, compare.LOSS_ON_CPU)


def _find_variant(criterion: Any, method: str) -> dict[str, Any]:
    """The facts with which the fused loss gives what the criterion does. Raises `Declined` if there are none."""
    family, plan = _family(criterion, method), Plan(trust="loss")
    code = read_code(METHODS[method], criterion, family.honoured)
    reads = code["reads"] | read_code(PARTS["bbox_loss"], criterion.bbox_loss, ())["reads"]
    usual, *others = family.probe_settings
    # With only the smallest box, the target scores sum to less than 1.
    samples = [_Sample(criterion, method, rows, usual) for rows in (ALL, SMALLEST)]
    samples += [_Sample(criterion, method, ALL, usual, one_bin=True)]
    samples += [_Sample(criterion, method, rows, other) for other in others for rows in (ALL, LONE)]
    variants = {**family.variants, **({"guided": (True, False)} if len(samples[0].inputs[0]) > 1 else {})}
    verdicts = []
    for values in itertools.product(*variants.values()):
        facts = dict(zip(variants, values, strict=True)) | {"asks_for_device": "is_cuda" in code["mentions"]}
        if verdict := _compare_all(samples, facts | {"reads": reads}, plan):
            return facts | samples[0].form | {"switches": code["switches"]}
        verdicts.append(verdict)
    raise Declined(verdicts[0])


def _compare_all(samples: list[_Sample], facts: Facts, plan: Plan) -> Verdict:
    """A variant may decline the settings of a later sample, since stock's code then runs."""
    for sample in samples:
        try:
            if not (verdict := sample.compare(facts, plan)):
                return verdict
        except Declined as declined:
            if sample is samples[0]:  # This says nothing of the code, so it must not be remembered.
                return unchecked(declined.verdict.cause)
    return agrees()


def _probe_method(method: str, criterion: Any) -> Verdict:
    theirs = {name for part in _family(criterion, method).parts.values() for name in part.facts}
    return agrees(**{name: fact for name, fact in _find_variant(criterion, method).items() if name not in theirs})


def _probe_part(path: str, part: Any) -> Verdict:
    """A part is tested within a criterion of the installed release: the simplest that can hold it."""

    def within(family: type[Detection]) -> Verdict:
        host, (holder, _, name) = stock_criterion(family.stock_name), path.rpartition(".")
        setattr(part_at(host, holder) if holder else host, name, part)
        bins = getattr(host.bbox_loss.dfl_loss, "reg_max", 1)
        vars(host).update(reg_max=bins, use_dfl=bins > 1, no=host.nc + 4 * bins, proj=torch.arange(float(bins)))
        if hasattr(part, "sigmas"):
            host.kpt_shape = [len(part.sigmas), 3]
        facts, (_, honoured, own) = _find_variant(host, whole_method(host)), family.parts[path]
        switches = read_code(PARTS[path], part, honoured)["switches"]
        return agrees(**{name: facts[name] for name in own if name in facts}, switches=switches)

    hosts = {family.rotated: family for family in FAMILIES if path in family.parts}
    first = attempt(partial(within, hosts.pop(False)))
    return first or next(filter(None, (attempt(partial(within, family)) for family in hosts.values())), first)


def branch_examples(networks: Sequence[nn.Module]) -> Iterator[Any]:
    for criterion in (*criteria_of(networks), *(stock_criterion(family.stock_name) for family in FAMILIES[::-1])):
        yield from branch_losses(criterion).values()


def _method_examples(method: str, networks: Sequence[nn.Module]) -> Iterator[Any]:
    for criterion in branch_examples(networks):
        if whole_method(criterion) == (CALL if method == CALL else LOSS):
            yield from [criterion] if method != TERMS or family_of(criterion) is Detection else []


def _part_examples(path: str, networks: Sequence[nn.Module]) -> Iterator[Any]:
    parts = (part_at(criterion, path) for criterion in branch_examples(networks))
    return (part for part in parts if isinstance(part, nn.Module))


METHODS = {
    method: Role(
        name,
        "loss",
        TABLE,
        (method,),
        partial(_probe_method, method),
        partial(_method_examples, method),
        library=((nn.BCEWithLogitsLoss, "forward"),),
    )
    for method, name in ((LOSS, "a whole loss"), (TERMS, "the detection terms"), (CALL, "a whole loss of maps"))
}
PARTS = {
    path: Role(
        part.role, "loss", TABLE, ("forward", "__call__"), partial(_probe_part, path), partial(_part_examples, path)
    )
    for path, part in {path: part for family in FAMILIES for path, part in family.parts.items()}.items()
}
