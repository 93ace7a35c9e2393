"""Report the version and the path of a program that is installed here."""

import re
import shutil
import subprocess


def version_and_path(*command: str) -> str:
    done = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace")
    version = re.search(r"\d+\.\d+\.\d+", done.stdout)
    return f"{version[0] if version else 'of no known version'} ({shutil.which(command[0])})"
