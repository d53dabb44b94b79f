"""A detection head's logits level by level, which the fused loss takes with nothing concatenated.

This form only ever passes from here to code of ours. Users' code gets stock's.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.guard import compare
from yolo11_fast.guard.isolate import CPU, noise_like, replicate
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import Verdict, agrees
from yolo11_fast.integration.modules.base import TABLE
from yolo11_fast.integration.modules.check import randomised
from yolo11_fast.integration.modules.head import BARE_CONVOLUTION, HeadSwap, named_leaves, probe_features, stock_head
from yolo11_fast.integration.modules.layer_loop import call_as_written
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import swap_out, swaps_take
from yolo11_fast.nn.layers import head_branch, head_logits
from yolo11_fast.reference.head import Logits
from yolo11_fast.wiring.attachments import attachment
from yolo11_fast.wiring.inbox import exposed
from yolo11_fast.wiring.slots import run

PAIRS = {"one2many": ("cv2", "cv3"), "one2one": ("one2one_cv2", "one2one_cv3")}
# What the branch `cv4` gives, under the name that a criterion knows it by, in a head that has this attribute.
_THIRD_OUTPUTS = {"cv5": "auxiliary", "proto": "mask_coefficient", "kpt_shape": "kpts", "ne": "angle"}


@dataclass(frozen=True)
class ByLevel:
    branches: list[Logits]  # The main one, and perhaps an auxiliary one.
    extras: dict[str, Any]  # The levels of a third output, with angles as logits, and any prototypes.
    features: list[Tensor]
    by_name: bool  # Whether stock's head gives a dict, or a list of maps.

    def as_stock(self) -> Any:
        extras = {
            name: levels if isinstance(levels, Tensor) else torch.cat([level.flatten(2) for level in levels], 2)
            for name, levels in self.extras.items()
        }
        if "angle" in extras:
            extras["angle"] = (extras["angle"].sigmoid() - 0.25) * math.pi
        if self.by_name:
            return self.branches[0].concatenated() | {"feats": exposed(self.features)} | extras
        maps = [torch.cat(pair, 1) for logits in self.branches for pair in zip(*logits, strict=True)]
        return (maps, *extras.values()) if extras else maps


def as_stock_output(preds: Any) -> Any:
    return preds.as_stock() if isinstance(preds, ByLevel) else preds


def logits_by_level(plan: Plan, head: Any, features: Any, wanted: Sequence[str]) -> Any:
    """What `head(features)` gives in training, but by level; or None. `wanted` names the criterion's branches."""
    if not (head.training and HeadSwap.matches(head) and not attachment(head)):
        return None
    if not (known := plan.recognise(TRAINING_HEAD, head)):
        return None
    third = known.facts["third"]
    has_both = all(head._modules.get(branch) is not None for branch in PAIRS["one2one"])
    if len(features) != head.nl * (1 + (third == "auxiliary")) or not swaps_take(features[0]) or (has_both and third):
        return None
    if len(head.cv2 or ()) != head.nl:  # A level was dropped, and its branches were left.
        return None
    if sorted(wanted) != (list(PAIRS) if has_both else [""]):
        return None
    fuses = bool(plan.kernels and plan.wants("norm"))
    return _by_level(head, features if fuses else exposed(features), has_both, known.facts["by_name"], third, fuses)


def _by_level(head: Any, features: list[Tensor], has_both: bool, by_name: bool, third: str | None, fuses: bool) -> Any:
    """Unless it `fuses`, each branch is called as a module."""
    logits_of, run_branch = (head_logits, head_branch) if fuses else (Logits.of, call_as_written)

    def pair(names: tuple[str, str], features: list[Tensor]) -> Logits:
        return logits_of(head._modules[names[0]], head._modules[names[1]], features)

    branches = [pair(PAIRS["one2many"], features[: head.nl])]
    extras: dict[str, Any] = {}
    if third == "auxiliary":
        branches.append(pair(("cv4", "cv5"), features[head.nl :]))
    elif third:
        extras[third] = [run_branch(layers, level) for layers, level in zip(head.cv4, features, strict=True)]
        extras |= {"proto": exposed(run(head.proto, features[0]))} if third == "mask_coefficient" else {}
    main = ByLevel(branches, extras, features, by_name)
    if not has_both:
        return main
    detached = [level.detach() for level in features]
    return {"one2many": main, "one2one": ByLevel([pair(PAIRS["one2one"], detached)], {}, detached, by_name)}


def _probe(original: Any) -> Verdict:
    """With one pair of branches, and then with the second pair of an end-to-end head."""
    head = replicate(original, device=CPU, dtype=torch.float32).train()
    swap_out(head)
    features = [level.requires_grad_() for level in probe_features(head)]

    def observed(output: Any) -> dict[str, Tensor]:
        seen = named_leaves(output)
        leaves = [leaf for _, leaf in sorted(seen.items()) if leaf.requires_grad]
        gradients = torch.autograd.grad(leaves, features, [noise_like(leaf) for leaf in leaves])
        return seen | {f"gradient of input {index}": gradient for index, gradient in enumerate(gradients)}

    third = next((name for attribute, name in _THIRD_OUTPUTS.items() if hasattr(head, attribute)), None)
    for has_both in (False,) if third else (False, True)[hasattr(head, "one2one_cv2") :]:
        if has_both:
            head.one2one_cv2, head.one2one_cv3 = copy.deepcopy((head.cv2, head.cv3))
            vars(head).update(end2end=True, _end2end=True)
        expected = randomised(head)(list(features))
        by_name = isinstance(expected["one2many"] if has_both else expected, dict)
        ours = _by_level(head, features, has_both, by_name, third, fuses=True)
        ours = {name: pair.as_stock() for name, pair in ours.items()} if has_both else ours.as_stock()
        compare.close(observed(ours), observed(expected), compare.SAME_FORMULA).require()
    return agrees(by_name=by_name, third=third)


def _examples(networks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    heads = map(stock_head, ("Detect", "Segment", "Pose", "OBB"))
    return (module for owner in (*heads, *networks) for module in owner.modules() if HeadSwap.matches(module))


TRAINING_HEAD = Role(
    "a detection head in training",
    part=None,  # Running it as written costs only a concatenation.
    table=TABLE,
    methods=("forward", "__call__"),
    probe=_probe,
    examples=_examples,
    honours=("_inference", "postprocess", "end2end", "kpts_decode"),
    library=((nn.Sequential, "forward"), *BARE_CONVOLUTION),
)
