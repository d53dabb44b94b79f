"""A training loop of one's own, around Ultralytics' network and loss. It fits one random batch.

python examples/own_loop.py [MODEL] [STEPS] [IMAGE_SIZE]
"""

import sys

import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

import yolo11_fast


def main(config: str = "yolo11n.yaml", steps: str = "20", size: str = "320") -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device.type == "cuda"
    model = DetectionModel(config, nc=3, verbose=False).to(device, memory_format=torch.channels_last)
    model.args = get_cfg()  # The gains of the loss.

    yolo11_fast.accelerate(model)
    yolo11_fast.capture_step(model)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    scaler = torch.amp.GradScaler(enabled=on_gpu)
    batch = {
        "img": torch.rand(2, 3, int(size), int(size), device=device),
        "batch_idx": torch.tensor([0.0, 1.0], device=device),
        "cls": torch.tensor([[2.0], [0.0]], device=device),
        "bboxes": torch.tensor([[0.5, 0.5, 0.6, 0.4], [0.4, 0.6, 0.5, 0.7]], device=device),  # Centre and size, 0 to 1.
    }
    for step in range(int(steps)):
        with torch.autocast(device.type, enabled=on_gpu):
            loss = model(batch)[0].sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")
    print(yolo11_fast.report(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
