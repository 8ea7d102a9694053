"""Reading a compiled CUDA kernel's machine code."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9_]+)([^;]*);")


def find_disassembler():
    wheels = (path for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/nvdisasm"))
    return next(wheels, None) or shutil.which("nvdisasm")


def _kernels(cubin, folder):
    """Each kernel's instructions, as (opcode, the index that it branches to or None)."""
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    listing = subprocess.run([find_disassembler(), "-c", path], check=True, capture_output=True, text=True).stdout
    for section in listing.split("\t.section\t.text.")[1:]:
        labels, lines = {}, []
        for line in section.splitlines():
            if line.endswith(":"):
                labels[line[:-1]] = len(lines)
            elif match := _INSTRUCTION.search(line):
                target = re.search(r"`\((.*)\)", match[3]) if match[2] == "BRA" else None
                lines.append((match[2], target and target[1]))
        yield [(opcode, labels.get(target)) for opcode, target in lines]


def _loops(cubin, folder, wanted):
    """The opcodes of each wanted loop that has no other within it."""
    for kernel in _kernels(cubin, folder):
        opcodes = [opcode for opcode, _ in kernel]
        spans = [(target, end + 1) for end, (_, target) in enumerate(kernel) if target is not None and target < end]
        spans = [(a, b) for a, b in spans if "EXIT" not in opcodes[a:b] and wanted(set(opcodes[a:b]))]
        for a, b in spans:
            if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans):
                yield opcodes[a:b]


def main_loop(cubin, folder):
    """The opcodes of the shortest loop that has both matrix products and exponentials."""
    return min(
        _loops(cubin, folder, lambda loop: {"HMMA", "HGMMA", "IMMA", "IGMMA"} & loop and "MUFU" in loop), key=len
    )


def product_loops(cubin, folder):
    """The loops over blocks of a backward pass or the grouped family, in which a warpgroup may have no exponentials."""
    return list(
        _loops(cubin, folder, lambda loop: "HGMMA" in loop or {"HMMA", "F2FP"} <= loop or {"HMMA", "MUFU"} <= loop)
    )
