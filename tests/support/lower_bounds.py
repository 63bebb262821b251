"""Prints the lower bounds in pyproject.toml as exact versions. Its argument is the extras, with commas between."""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
of_extras = [line for extra in sys.argv[1].split(",") for line in project["optional-dependencies"][extra]]
for requirement in map(Requirement, project["dependencies"] + of_extras):
    [bound] = [specifier.version for specifier in requirement.specifier if specifier.operator == ">="]
    print(f"{requirement.name}=={bound}")
