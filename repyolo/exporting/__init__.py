"""export.py: folding a checkpoint, writing each format, and proving what was written."""
