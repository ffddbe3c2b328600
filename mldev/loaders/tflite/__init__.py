"""Reads .tflite and .circle files."""
