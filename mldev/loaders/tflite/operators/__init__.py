"""Translators from TFLite operators to descriptors, one family a file."""
