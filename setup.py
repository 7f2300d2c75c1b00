"""Builds the compiled core. If that fails, the install goes on, and warmstart uses its Python path."""

import glob
import os
import sysconfig

from setuptools import Extension, setup

core = Extension(
    "warmstart.memory._core",
    sources=sorted(glob.glob("src/warmstart/memory/csrc/*.c")),
    depends=["src/warmstart/memory/csrc/core.h"],
    extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off"],  # a fused multiply and add rounds unlike NumPy's
    py_limited_api=True,
    optional=True,
)

# A Python without the interpreter's lock has no limited API.
if sysconfig.get_config_var("Py_GIL_DISABLED") or os.environ.get("WARMSTART_CORE") == "python":
    setup()
else:
    setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp310"}})
