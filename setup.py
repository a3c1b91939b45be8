"""Ships the top-level ``configs/`` folder inside the wheel; the rest is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithConfigs(build_py):
    def run(self) -> None:
        super().run()
        destination = Path(self.build_lib, "dfq_mm", "configs")
        shutil.rmtree(destination, ignore_errors=True)
        shutil.copytree("configs", destination, ignore=shutil.ignore_patterns("__pycache__"))


setup(cmdclass={"build_py": BuildWithConfigs})
