"""`python -m yolo11_fast.cli` is `yolo11-fast`."""

from yolo11_fast.cli import main

if __name__ == "__main__":
    main()
