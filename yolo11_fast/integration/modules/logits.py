"""A detection head's logits level by level, which the fused loss takes with nothing concatenated.

This form only ever passes from here to code of ours. Users' code gets stock's.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.guard import compare
from yolo11_fast.guard.isolate import CPU, noise_like, replicate
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import Verdict, agrees
from yolo11_fast.integration.modules.base import TABLE
from yolo11_fast.integration.modules.check import randomised
from yolo11_fast.integration.modules.head import HeadSwap, named_leaves, probe_features, stock_head
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import swap_out, swaps_take
from yolo11_fast.nn.layers import head_logits
from yolo11_fast.reference.head import Logits
from yolo11_fast.wiring.attachments import attachment
from yolo11_fast.wiring.inbox import exposed

PAIRS = {"one2many": ("cv2", "cv3"), "one2one": ("one2one_cv2", "one2one_cv3")}


def logits_by_level(plan: Plan, head: Any, features: Any, wanted: Sequence[str]) -> Any:
    """What `head(features)` gives in training, but by level; or None. `wanted` names the criterion's branches."""
    if not (head.training and HeadSwap.matches(head) and not attachment(head)):
        return None
    if not (known := plan.recognise(TRAINING_HEAD, head)) or len(features) != head.nl or not swaps_take(features[0]):
        return None
    has_both = all(head._modules.get(branch) is not None for branch in PAIRS["one2one"])
    if sorted(wanted) != (list(PAIRS) if has_both else [""]):
        return None
    return _by_level(head, features, has_both, known.facts["by_name"])


def _by_level(head: Any, features: list[Tensor], has_both: bool, by_name: bool) -> Any:
    def pair(name: str, features: list[Tensor]) -> Any:
        box_branch, class_branch = (head._modules[branch] for branch in PAIRS[name])
        logits = head_logits(box_branch, class_branch, features)
        return logits._asdict() | {"feats": features} if by_name else list(zip(*logits, strict=True))

    main = pair("one2many", features)
    return {"one2many": main, "one2one": pair("one2one", [level.detach() for level in features])} if has_both else main


def concatenated(preds: Any) -> Any:
    """Stock's structure, from that or from logits by level."""
    if isinstance(preds, dict) and isinstance(preds.get("boxes"), tuple):
        exposed(preds["feats"])
        return preds | Logits(preds["boxes"], preds["scores"]).concatenated()
    if isinstance(preds, list) and preds and isinstance(preds[0], tuple):
        return [torch.cat(pair, 1) for pair in preds]
    return preds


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

    for has_both in (False, True)[hasattr(head, "one2one_cv2") :]:
        if has_both:
            head.one2one_cv2, head.one2one_cv3 = copy.deepcopy((head.cv2, head.cv3))
            vars(head).update(end2end=True, _end2end=True)
        expected = randomised(head)(list(features))
        by_name = isinstance(expected["one2many"] if has_both else expected, dict)
        ours = _by_level(head, features, has_both, by_name)
        ours = {name: concatenated(pair) for name, pair in ours.items()} if has_both else concatenated(ours)
        compare.close(observed(ours), observed(expected), compare.SAME_FORMULA).require()
    return agrees(by_name=by_name)


def _examples(networks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    return (module for owner in (stock_head(), *networks) for module in owner.modules() if HeadSwap.matches(module))


TRAINING_HEAD = Role(
    "a detection head in training",
    part=None,  # Running it as written costs only a concatenation.
    table=TABLE,
    methods=("forward", "__call__"),
    probe=_probe,
    examples=_examples,
    honours=("_inference", "postprocess", "end2end"),
)
