"""Print each requirement pinned to its lower bound, for `pip install -r`."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + [line for name in extras if name != "dev" for line in extras[name]]:
    if not requirement.startswith("chirpsift["):
        print(requirement.replace(">=", "=="))
