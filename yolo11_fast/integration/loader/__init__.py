"""Augmentation on the device: workers decode, a cache keeps the images, and one kernel renders each batch."""

from yolo11_fast.integration.loader.loader import DeviceLoader
from yolo11_fast.integration.loader.loading import DeviceLoading
from yolo11_fast.integration.loader.stages import UnsupportedError

__all__ = ["DeviceLoader", "DeviceLoading", "UnsupportedError"]
