"""The async face of the device."""
