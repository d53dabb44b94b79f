"""Decides whether fused code may stand in for someone else's. It knows nothing of Ultralytics."""
