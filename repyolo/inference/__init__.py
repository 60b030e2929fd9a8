"""Images and video in, boxes out: the Predictor and detect.py."""
