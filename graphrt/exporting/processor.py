"""The check, in instructions that any CPU has, that this one can run the kernels."""

from __future__ import annotations

from graphrt.exporting.status import Status, refuse
from graphrt.simd.hosted import Code, function
from graphrt.simd.targets import ARM_CAPABILITIES, ARM_DOT_PRODUCT, Target
from graphrt.simd.values import Value

_EAX, _EBX, _ECX = range(3)
_EXTENDED = -(2**31)  # 0x80000000, where a second range of leaves begins.
# CPUID's leaf, sub-leaf, register and bit.
_X86 = {
    "osxsave": (1, 0, _ECX, 27),
    "fma": (1, 0, _ECX, 12), "movbe": (1, 0, _ECX, 22), "f16c": (1, 0, _ECX, 29),
    "bmi": (7, 0, _EBX, 3), "avx2": (7, 0, _EBX, 5), "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16), "avx512dq": (7, 0, _EBX, 17), "avx512cd": (7, 0, _EBX, 28),
    "avx512bw": (7, 0, _EBX, 30), "avx512vl": (7, 0, _EBX, 31), "avx512vnni": (7, 0, _ECX, 11),
    "avxvnni": (7, 1, _EAX, 4), "lzcnt": (_EXTENDED + 1, 0, _ECX, 5),
}  # fmt: skip
_SAVED_REGISTERS = {8: 0x06, 16: 0xE6}  # By lanes: the bits of XCR0 that the system must set.


@function
def check_processor(k: Code, target: Target) -> None:
    def need(present: Value, what: str) -> None:
        refuse(
            k, ~present, Status.WRONG_CPU,
            f"this library was exported for {target.name}, and this machine lacks {what}; "
            "export the model again with another --target",
        )  # fmt: skip

    if target.arch == "aarch64" and "dotprod" in target.features:
        need((k.c("getauxval", ARM_CAPABILITIES) & ARM_DOT_PRODUCT).differs(0), "dotprod")
    if target.arch == "x86_64" and target.features:
        for feature in (*target.features, "osxsave"):
            need(_has(k, *_X86[feature]), feature)
        saved, _ = k.instruction("xgetbv", "={ax},={dx},{cx}", 0)
        wanted = _SAVED_REGISTERS[target.lanes]
        need((saved & wanted).equals(wanted), "the system's support for its registers")


def _has(k: Code, leaf: int, subleaf: int, register: int, bit: int) -> Value:
    def cpuid(leaf: int, subleaf: int) -> list[Value]:
        return k.instruction("cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", leaf, subleaf)

    # A leaf past the last gives another's bits.
    exists = cpuid(min(leaf & _EXTENDED, 0), 0)[_EAX] >= leaf
    return exists & ((cpuid(leaf, subleaf)[register] >> bit) & 1).differs(0)
