"""What a rewrite may ask about the machine."""

from __future__ import annotations

from dataclasses import dataclass

from tc.options import Cpu, Gpu, Options


@dataclass(frozen=True)
class Device:
    target: Gpu | Cpu
    options: Options
