"""The device with no I/O and no clock: time comes in as an argument."""
