"""An ordinary Ultralytics script, with one line added.

python examples/ultralytics_script.py DATA.yaml [MODEL] [EPOCHS] [IMAGE_SIZE]
"""

import sys

from ultralytics import YOLO

import yolo11_fast


def main(data: str, weights: str = "yolo11n.yaml", epochs: str = "10", size: str = "640") -> None:
    model = yolo11_fast.accelerate(YOLO(weights))
    model.train(data=data, epochs=int(epochs), imgsz=int(size))
    print(yolo11_fast.report(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
