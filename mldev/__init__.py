"""A software inference accelerator for asyncio."""
