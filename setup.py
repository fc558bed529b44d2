"""Describes the C kernel, which pyproject.toml cannot: a free-threaded Python has no limited API to build it with."""

import sysconfig

from setuptools import Extension, setup

LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "kvconnector.memory._kernel",
            sources=["kvconnector/memory/_kernel.c"],
            depends=[f"kvconnector/memory/{name}.h" for name in ("copy_crc", "fold", "guard", "ring")],
            extra_compile_args=["-O3"],
            py_limited_api=LIMITED,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if LIMITED else {},
)
