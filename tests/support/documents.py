"""Comparing stored JSON with what is written today."""


def assert_holds(new, old):
    """`new` has all that `old` has, and perhaps more keys."""
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old
