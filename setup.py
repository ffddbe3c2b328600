"""Compiles each module that has a `.pxd` beside it. Where that fails, the source runs as it is.

An editable install is never compiled, since a built module would hide later edits of its source.
MLDEV_COMPILE=0 skips compiling, and MLDEV_COMPILE=1 makes a failure an error.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # Annotations are for mypy. The .pxd files give the C types.
    "infer_types": True,
    "binding": False,  # The interpreter calls built-in methods more quickly than Cython's own.
    "initializedcheck": False,
    "auto_pickle": False,
}


class CompileAllOrNothing(build_ext):
    """A compiled module needs its compiled neighbours, so one failure drops them all."""

    def run(self):
        wish = os.environ.get("MLDEV_COMPILE")
        if self.editable_mode or wish == "0":
            self.extensions = []
            return
        try:
            self.compile()
        except Exception as error:
            if wish == "1":
                raise
            self.warn(f"mldev will run uncompiled: {error}")
            for built in self.get_outputs():
                Path(built).unlink(missing_ok=True)
            self.extensions = []

    def compile(self):
        from Cython.Build import cythonize

        translated = cythonize(
            self.extensions, compiler_directives=DIRECTIVES, build_dir=self.build_temp, quiet=True
        )
        for extension, in_c in zip(self.extensions, translated, strict=True):
            extension.sources = in_c.sources
        self.parallel = os.cpu_count()
        super().run()


def extension(declarations):
    source = declarations.with_suffix(".py")
    flags = [] if os.name == "nt" else ["-O3", "-g0"]
    if sys.platform == "linux":
        flags.append("-fno-plt")  # Calls into the interpreter save a jump.
    name = ".".join(source.with_suffix("").parts)
    return Extension(name, [str(source)], include_dirs=[np.get_include()], extra_compile_args=flags)


if __name__ == "__main__":
    # A folder of its own, so that nothing left by an earlier build gets into this one.
    with tempfile.TemporaryDirectory() as scratch:
        setup(
            ext_modules=[extension(path) for path in sorted(Path("mldev").rglob("*.pxd"))],
            cmdclass={"build_ext": CompileAllOrNothing},
            options={"build": {"build_base": scratch}},
        )
