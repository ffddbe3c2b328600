"""A small int8 network that tells eight tones apart, and samples for it, with no download."""

from mldev.demo.tones import TONES, tone_samples, tones_model

__all__ = ["TONES", "tone_samples", "tones_model"]
