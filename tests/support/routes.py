"""Forces any route of any back end, and runs it: natively, under QEMU or in software."""

import platform
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import pytest

import qcompile
from qcompile.ir.types import I32
from qcompile.lowering import build
from qcompile.lowering.codegen.values import shuffle
from qcompile.lowering.cpu.attention import lower_attention
from qcompile.lowering.cpu.backend import CpuBackend
from qcompile.lowering.cpu.isa import instruction_set_for
from qcompile.lowering.cpu.isa.generic import GENERIC_X86
from qcompile.lowering.cpu.products import routes_for
from qcompile.lowering.cpu.products.register_tiles import BytePairRoute
from qcompile.lowering.cuda.backend import CudaBackend
from qcompile.targets import CPU_TARGETS, find_target
from tests.support import c_runner, programs
from tests.support.software_matrices import SoftwareUnit

# But for one route, this target's code is that of `x86-avx512vbmi`.
_BFLOAT16 = "x86-avx512bf16"
NATIVE_TARGETS = [x.name for x in CPU_TARGETS if not x.missing_here() and x.name != _BFLOAT16]


def in_software(kernel):
    """The instruction, from its M, N and K alone."""
    m, n, k = kernel.m, kernel.n, kernel.k
    places = [(row, column) for row in range(m) for column in range(n)]

    def step(sums, data, weights):
        for term in range(k):
            left = shuffle(
                [data], [(row if m > 1 else column) * k + term for row, column in places]
            )
            right = shuffle([weights], [column * k + term for _, column in places])
            sums = sums + left.to(I32) * right.to(I32)
        return sums

    return replace(kernel, step=step)


def backend_of(target, *, emulates=False):
    """What this machine lacks, QEMU runs if it is Arm's, and else its instructions are emulated."""
    if target.machine != platform.machine():
        programs.require(*programs.ARM)
    is_native = not emulates and not target.missing_here()
    if target.is_cuda or target.machine != platform.machine() or is_native:
        return build.backend_for(target)
    host, isa = CpuBackend(find_target("cpu")), instruction_set_for(target)
    host.isa = replace(
        isa,
        processor=host.isa.processor,
        intrinsics=host.isa.intrinsics,
        wide=in_software(isa.wide),
        bytes=tuple(map(in_software, isa.bytes)),
        byte_pairs=None,
        bfloat16=None,
        matrix_unit=isa.matrix_unit and SoftwareUnit,
        dot=GENERIC_X86.dot,
        pick_floats=GENERIC_X86.pick_floats,
        pick_bytes=GENERIC_X86.pick_bytes,
    )
    host.routes = routes_for(host.isa)
    host.lowerings = {**host.lowerings, "attention": partial(lower_attention, host.isa)}
    return host


class Preferred:
    """A route that wins wherever it accepts, and that counts how often it did."""

    least_cost = -1

    def __init__(self, route):
        self.accepts, self._route, self.uses = route.accepts, route, 0

    def cost(self, problem):
        return self.least_cost

    def pack(self, problem):
        self.uses += 1
        return self._route.pack(problem)


@dataclass(frozen=True)
class Choice:
    target: object
    route: str
    emulates: bool = False

    def __str__(self):
        return f"{self.target.name}-{self.target.machine}: {self.route}"

    @contextmanager
    def _forced(self):
        backend = backend_of(self.target, emulates=self.emulates)
        preferred = Preferred(next(x for x in backend.routes if x.name == self.route))
        backend.routes = [preferred, *backend.routes]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(build, "backend_for", lambda _: backend)
            yield
        assert preferred.uses, f"{self} did not accept the product"

    def compile(self, model, *inputs, shapes=None):
        """Gives a function of the inputs, with the model's `report`."""
        with self._forced():
            compiled = qcompile.compile(model, inputs, dynamic_shapes=shapes)
        if self.target.machine == platform.machine():
            return compiled

        def emulated(*given):
            return c_runner.run(compiled, *given)

        emulated.report = compiled.report
        return emulated


def every_choice():
    """Each route of each target that can run here, given the programs that it needs."""
    for target in (*CPU_TARGETS, find_target("cuda-sim")):
        if target.name == _BFLOAT16:
            yield from [] if target.missing_here() else [Choice(target, "bfloat16 pairs")]
        elif target.machine in (platform.machine(), "aarch64"):
            routes = (
                CudaBackend.routes if target.is_cuda else routes_for(instruction_set_for(target))
            )
            # The saturating multiply is not emulated.
            is_emulated = target.machine == platform.machine() and target.missing_here()
            runs = (x for x in routes if not (is_emulated and isinstance(x, BytePairRoute)))
            yield from (Choice(target, route.name) for route in runs)
