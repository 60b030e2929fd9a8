"""Weights on disk: our format, other programs' pickles, ImageNet classifiers, and transfer between models."""
