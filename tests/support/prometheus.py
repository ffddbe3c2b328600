"""Reads a page of metrics with prometheus_client's own parser."""

from prometheus_client.parser import text_string_to_metric_families


def samples_of(page):
    """Each value by its metric's name and its labels' values, `model` first. None may repeat."""
    samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
    values = {}
    for sample in samples:
        labels = dict(sample.labels)
        values[sample.name, labels.pop("model"), *labels.values()] = sample.value
    assert len(values) == len(samples)
    return values
