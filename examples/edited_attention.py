"""A fork's edit is kept: the edited block runs its own code, and the layers around and inside it are still fused.

python examples/edited_attention.py
"""

import torch
from ultralytics import YOLO
from ultralytics.nn.modules.block import Attention

import yolo11_fast


class GatedAttention(Attention):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x) * x.sigmoid()


def main() -> None:
    model = YOLO("yolo11n.yaml")
    model.model.model[10].m[0].attn = GatedAttention(128, num_heads=2)
    print(yolo11_fast.report(yolo11_fast.accelerate(model)))


if __name__ == "__main__":
    main()
