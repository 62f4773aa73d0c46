"""Builds the launcher, and ships the native sources that are compiled at run time."""

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

launcher = Extension("tilelang.runtime._launcher", ["src/launcher/launcher.pyx"], include_dirs=["src/launcher"])

setup(
    packages=[*find_packages(include=["tilelang*"]), "tilelang.native"],
    package_dir={"tilelang.native": "src"},
    package_data={"": ["*.json", "*.pyi", "py.typed"], "tilelang.native": ["**/*.h", "**/*.cpp"]},
    include_package_data=False,
    ext_modules=cythonize([launcher], build_dir="build"),
)
