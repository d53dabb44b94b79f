"""Augmentation on the device: workers decode, a pool keeps the images, and one kernel renders each batch."""

from yolo11_fast.integration.loader.loader import DeviceLoader
from yolo11_fast.integration.loader.settings import UnsupportedError
from yolo11_fast.integration.loader.trainer import DeviceLoading

__all__ = ["DeviceLoader", "DeviceLoading", "UnsupportedError"]
