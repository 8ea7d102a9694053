"""How a CMake build compiles each of this project's source files."""

import itertools
import json
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Compilation:
    target: str
    compiler: str
    flags: tuple[str, ...]


def read_compilations(build: Path) -> dict[Path, Compilation]:
    """In the order of each target's sources. Generated files and those of other projects are left out."""
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard", "*.cpp"], cwd=ROOT, text=True)
    ours = {ROOT / name for name in listed.splitlines()}
    compilations = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if (file := Path(entry["file"]).resolve()) in ours:
            words = iter(shlex.split(entry["command"]))
            compiler, *flags = itertools.takewhile(lambda word: word != "-o", words)
            compilations[file] = Compilation(next(words).partition(".dir/")[0], compiler, tuple(flags))
    return compilations
