"""The training step under Ultralytics: its graph, its optimizer, its progress bar and its memory."""
