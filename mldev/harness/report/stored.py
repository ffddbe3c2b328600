"""Reports and plans as JSON files."""

import json
import os
import reprlib
from pathlib import Path
from typing import Any, Self

import attrs

from mldev.errors import ValidationError
from mldev.files.outputs import atomic_write

VERSION = 1


@attrs.frozen
class Stored:
    """A result whose JSON has the same fields. Those with a default may be missing from it."""

    def to_dict(self) -> dict[str, Any]:
        """What `save` writes."""
        return attrs.asdict(self)

    def save(self, path: str | os.PathLike[str], *, indent: int | None = 1) -> None:
        """Write it as JSON. With `indent=None` that is one line, and much quicker."""
        text = json.dumps(self.to_dict(), indent=indent, allow_nan=False)
        with atomic_write(path) as stream:
            stream.write(f"{text}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` or `--json` wrote. Raises `ValidationError` for any other file."""
        import cattrs

        refusal = f"{path}: expected a {cls.__name__.lower()} of version {VERSION}"
        try:
            document = json.loads(Path(path).read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValidationError(f"{refusal}, but it is not JSON: {error}") from None
        version = document.get("version") if isinstance(document, dict) else None
        if version != VERSION:
            raise ValidationError(f"{refusal}, but its version is {reprlib.repr(version)}")
        try:
            return cattrs.structure(document, cls)
        except cattrs.BaseValidationError as error:
            raise ValidationError(f"{refusal}: {cattrs.transform_error(error)[0]}") from None
