"""What a Pillow image holds.

Pillow decodes a file at its first use. If that raises, the next use may get wrong pixels.
"""

import os
import sys
from functools import partial
from typing import Any

from mldev.device.marks import Equal, Undo

_MOST_PIXELS = 16 << 20
# Pillow's own, which show in the pixels or change as those are read.
_WORKINGS = {"im", "map", "palette", "pyaccess", "readonly", "encoderinfo", "encoderconfig"}


def of_image(image: Any, undo: Undo) -> list[Any] | None:
    fields = vars(image)
    exif = fields.get("_exif")
    members = [held for name, held in fields.items() if name[0] != "_" and name not in _WORKINGS]
    if not _is_decoded(image):
        if exif is None:
            undo.append(partial(_open_again, image, image.filename or image.fp, _header(image)))
        return [Equal(_header(image)), exif, *members]
    if fields.get("tile") or image.width * image.height > _MOST_PIXELS:  # Or a frame is to come.
        return None
    if exif is None:
        undo.append(partial(fields.update, _exif=None))
    return [Equal(image.copy()), exif, *members]


def _is_decoded(image: Any) -> bool:
    return vars(image).get("_im", vars(image).get("im")) is not None  # The latter until Pillow 11.


def _header(image: Any) -> tuple[object, ...]:
    """A path may have come to name another file."""
    file = os.fstat(image.fp.fileno()) if image.filename else None
    version = file and (file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns)
    return image.mode, image.size, image.tell(), dict(image.info), set(vars(image)), version


def _open_again(image: Any, source: Any, header: tuple[object, ...]) -> None:
    if _is_decoded(image) or _header(image) != header:  # A failed decoding may leave only traces.
        with sys.modules["PIL.Image"].open(source) as fresh:
            if _header(fresh) == header:
                image.__dict__, fresh.__dict__ = fresh.__dict__, image.__dict__
