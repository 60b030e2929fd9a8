"""val.py: scoring models on a split, timing them, and reporting both."""
