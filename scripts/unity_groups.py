"""Usage: scripts/unity_groups.py BUILD_DIR JOBS

Prints groups of source files that can be compiled as one, a group on each line. A unity build parses the headers once
for each group, and they are most of a file's cost. Two files may well use one private name, so each group is tried.
"""

import math
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compilations import ROOT, Compilation, read_compilations

MOST_FILES = 20  # More would clash more often, and leave too few groups to share between the cores.


def split(compilation: Compilation, files: list[Path]) -> list[list[Path]]:
    """The groups that these files make, each in their order. A file that is in none is compiled alone."""
    if len(files) < 2:
        return []
    command = [compilation.compiler, *compilation.flags, "-w", "-fsyntax-only", "-x", "c++", "-"]
    source = "".join(f'#include "{file}"\n' for file in files)
    attempt = subprocess.run(command, input=source, capture_output=True, text=True)
    if attempt.returncode == 0:
        return [files]
    with_errors = re.findall(r"^(.+):\d+:\d+: error:", attempt.stderr, re.MULTILINE)
    moved = [file for file in files[1:] if str(file) in with_errors] or files[len(files) // 2 :]
    return split(compilation, [file for file in files if file not in moved]) + split(compilation, moved)


def main(build: Path, jobs: int) -> None:
    alike = defaultdict(list)
    for file, compilation in read_compilations(build).items():
        alike[compilation].append(file)
    with ThreadPoolExecutor(jobs) as pool:
        attempts = []
        for compilation, files in alike.items():
            size = math.ceil(len(files) / math.ceil(len(files) / MOST_FILES))
            attempts += [pool.submit(split, compilation, files[i : i + size]) for i in range(0, len(files), size)]
    for attempt in attempts:
        for group in attempt.result():
            print(*(file.relative_to(ROOT) for file in group))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
