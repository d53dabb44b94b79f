"""Everything that knows of Ultralytics."""
