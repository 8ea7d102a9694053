"""Usage: scripts/tidy.py BUILD_DIR JOBS [GROUPS]

Runs clang-tidy on every source file of this project that the build compiles. With the output of unity_groups.py, it
checks each group as one file, and then on their own only the files in which that found something.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compilations import ROOT, read_compilations

_INCLUDE = re.compile(r'^#include ["<](.+)[">].*$', re.MULTILINE)


def joined(files: list[Path]) -> list[tuple[str, Path]]:
    """All the lines, each with its file. Including the files would not do: some checks look only at the main file."""
    lines = []
    earlier: set[str] = set()
    for file in files:
        headers: set[str] = set()
        for line in file.read_text().splitlines():
            if include := _INCLUDE.match(line):
                header = include[1]
                if (beside := file.parent / header).is_file():
                    line, header = line.replace(header, str(beside), 1), str(beside)
                if header in earlier and header not in headers:
                    line = ""  # It would look like a duplicate.
                headers.add(header)
            lines.append((line, file))
        earlier |= headers
    return lines


def findings_in(file: Path, flags: tuple[str, ...]) -> str:
    command = [os.environ.get("CLANG_TIDY", "clang-tidy"), "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    process = subprocess.run(
        [*command, str(file), "--", *flags, "-fno-caret-diagnostics"], capture_output=True, text=True
    )
    return f"{process.stdout}{process.stderr}{file} fails clang-tidy\n" if process.returncode else ""


def suspects(files: list[Path], flags: tuple[str, ...]) -> list[Path]:
    """The files that may have findings. Some come only from joining them, such as a declaration that two files have."""
    lines = joined(files)
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder) / "group.cpp"
        whole.write_text("".join(f"{line}\n" for line, _ in lines))
        findings = findings_in(whole, flags)
    if not findings:
        return []
    places = re.findall(r"^(.+):(\d+):\d+: error:", findings, re.MULTILINE)
    if "clang-diagnostic-error" in findings or {name for name, _ in places} != {str(whole)}:
        return files
    return sorted({lines[int(number) - 1][1] for _, number in places})


def findings_in_group(files: list[Path], flags: tuple[str, ...]) -> str:
    if len(files) > 1 and (files := suspects(files, flags)):
        print("Checking again, alone:", *(file.relative_to(ROOT) for file in files), flush=True)
    return "".join(findings_in(file, flags) for file in files)


def main(build: Path, jobs: int, listed_groups: str) -> None:
    compilations = read_compilations(build)
    groups = [[ROOT / name for name in line.split()] for line in listed_groups.splitlines()]
    groups += [[file] for file in compilations if not any(file in group for group in groups)]
    with ThreadPoolExecutor(jobs) as pool:
        findings = "".join(pool.map(lambda files: findings_in_group(files, compilations[files[0]].flags), groups))
    sys.exit(findings or None)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]).read_text() if len(sys.argv) > 3 else "")
