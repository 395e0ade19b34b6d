"""Runs the blocks that follow `<!-- example -->` in Markdown pages, each page in its own directory."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

# A flagged result is exit status 3, which an example may well get.
SHELL = 'set -e; chirpsift() { command chirpsift "$@" || [ $? = 3 ]; }\n'

for page in map(Path, sys.argv[1:]):
    with tempfile.TemporaryDirectory() as directory:
        for name, language, code in re.findall(
            r"<!-- example ?(\S*) -->\n```(\w+)\n(.*?)```", page.read_text(), re.DOTALL
        ):
            print(f"{page.name}: {code.splitlines()[0]}", flush=True)
            if name:
                Path(directory, name).write_text(code)
            else:
                command = ["bash", "-c", SHELL + code] if language == "sh" else [sys.executable, "-c", code]
                subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
