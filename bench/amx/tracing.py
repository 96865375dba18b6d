"""Follows a program instruction by instruction, and steps over those of AVX-512 and AMX.

No branch of a tile loop depends on their results, so it takes its real path on any x86-64 CPU with AVX2.
"""

import ctypes
import os
import re
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_TRACEME, _CONTINUE, _STEP, _GET_REGISTERS, _SET_REGISTERS = 0, 7, 9, 12, 13
_REGISTER_COUNT = 27
_RIP = 16
_NAMES = "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi"  # in the order of ptrace
_INDICES = {
    f"%{each}": index
    for index, name in enumerate(_NAMES.split())
    for each in (name, f"{name}d" if name[1].isdigit() else f"e{name[1:]}")
}
_LINE = re.compile(r"^ *(\w+):\t([0-9a-f ]+?) *\t(\S+) *(.*)$", re.MULTILINE)

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p


class Instruction(NamedTuple):
    address: int
    size: int
    name: str
    operands: str
    is_skipped: bool


def _disassembled(program: Path) -> dict[int, Instruction]:
    text = subprocess.check_output(["objdump", "-d", "--insn-width=16", program], text=True)
    found = {}
    for address, code, name, operands in _LINE.findall(text):
        is_skipped = code.startswith("62") or bool(re.search(r"%(tmm|k)\d", operands))
        found[int(address, 16)] = Instruction(int(address, 16), len(code.split()), name, operands, is_skipped)
    return found


def _request(kind: int, process: int, data: object = None) -> None:
    if _ptrace(kind, process, None, data) != 0:
        raise OSError(ctypes.get_errno(), "ptrace failed")


def _resume(kind: int, process: int) -> bool:
    """Whether it has stopped again, rather than ended."""
    _request(kind, process)
    _, status = os.waitpid(process, 0)
    if os.WIFSTOPPED(status) and os.WSTOPSIG(status) != signal.SIGTRAP:
        raise RuntimeError(f"the traced program got {signal.Signals(os.WSTOPSIG(status)).name}")
    return os.WIFSTOPPED(status)


def _follow_spill(instruction: Instruction, registers: ctypes.Array, spilled: dict[str, int]) -> None:
    """The compiler parks addresses and counts in the registers of AVX-512."""
    if not re.fullmatch("[kv]mov[dq]", instruction.name):
        return
    source, _, target = instruction.operands.partition(",")
    if source in _INDICES:
        spilled[target] = registers[_INDICES[source]]
    elif target in _INDICES and source in spilled:
        registers[_INDICES[target]] = spilled[source]


def _until_breakpoint(process: int, instructions: dict[int, Instruction]) -> list[Instruction]:
    registers = (ctypes.c_ulong * _REGISTER_COUNT)()
    trace = []
    spilled = {}
    while True:
        _request(_GET_REGISTERS, process, registers)
        while (instruction := instructions[registers[_RIP]]).is_skipped:
            trace.append(instruction)
            _follow_spill(instruction, registers, spilled)
            registers[_RIP] += instruction.size
        _request(_SET_REGISTERS, process, registers)
        _resume(_STEP, process)
        if instruction.name == "int3":
            return trace
        trace.append(instruction)


def traces(program: Path) -> Iterator[tuple[str, list[Instruction]]]:
    """What runs between each two breakpoints of a static program, with the line that it printed before."""
    instructions = _disassembled(program)
    with subprocess.Popen(
        [program], stdout=subprocess.PIPE, text=True, preexec_fn=lambda: _request(_TRACEME, 0)
    ) as child:
        try:
            os.waitpid(child.pid, 0)
            while _resume(_CONTINUE, child.pid):
                yield child.stdout.readline(), _until_breakpoint(child.pid, instructions)
        finally:
            child.kill()
