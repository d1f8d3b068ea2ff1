"""The recording driver with the simulator behind it: tc's `cuda` back end and the real CuPy, with no GPU.

A launch runs the source of the cubin that was loaded, on the bytes that CuPy packed. Streams run as late as they may,
so a missing wait gives a wrong value. Accesses are checked only against the blocks of CuPy's pool.
"""

import bisect
import collections
import ctypes
import functools
import re
import struct
import threading
from pathlib import Path

import numpy as np

from tc.runtime import nvrtc, toolchain
from tc.runtime import simulator_abi as abi
from tests.runtime.recording_driver import NOT_READY, StandIn

WIDTHS = {"P": 8, "T": 128, "f": 4, "d": 8}  # by the letters of a kernel's signature; a digit is its own width
RELAXED, CAPTURE_UNSUPPORTED = 2, 900


class OwnKernel:
    """One of tc's."""

    def __init__(self, driver, source, name):
        self.driver, self.name, self.built = driver, name, functools.cache(lambda: abi.Kernels(source, [name]))

    def bind(self, raw):
        letters, sizes = self.built().signature(self.name), raw.sizes[:]
        values = [ctypes.string_at(raw.parameters[n], WIDTHS.get(c) or int(c)) for n, c in enumerate(letters)]
        return functools.partial(self.run, letters, values, sizes)

    def run(self, letters, values, sizes):
        packed = np.frombuffer(b"".join(value.ljust(abi.ARGUMENT_BYTES, b"\0") for value in values), np.uint8)
        pointers = [struct.unpack_from("P", value)[0] for letter, value in zip(letters, values) if letter in "PT"]
        spans = [*self.driver.blocks_at(pointers), (packed.ctypes.data, packed.nbytes)]
        states = self.driver.open_bytes(max(size for _, size in spans))
        regions = (abi.Region * len(spans))(*(abi.Region(*span, states.ctypes.data, name=b"a block") for span in spans))
        entry, grid, block = self.built().entry(self.name), tuple(sizes[:3]), tuple(sizes[3:6])
        launch = abi.Launch(entry, packed.ctypes.data, regions, len(spans), sizes[6], False, 1, grid, block)
        if fault := abi.runtime().run(launch):
            raise RuntimeError(f"{self.name}, block {fault.block}, thread {fault.thread}: {fault.message.decode()}")


class CupyKernel:
    """One of CuPy's elementwise kernels. Their loops stride over the grid, so a single thread does it all."""

    def __init__(self, cupy, source):
        self.headers, self.libraries = Path(cupy.__file__).parent / "_core" / "include", {}
        self.source = re.sub(r"#include <cupy/(complex|atomics)\.cuh>", "", source)  # these need a CUDA compiler

    def bind(self, raw):
        name = raw.function[0].name.decode()
        if name not in self.libraries:
            head = Path(__file__).with_name("cupy_on_host.h").read_text()
            flags = ["-std=c++17", "-w", "-Wl,-Bsymbolic", f"-I{self.headers}"]
            self.libraries[name] = toolchain.load_library(f"{head}{self.source}\nEXPORT({name})", "c++", flags)
        library = self.libraries[name]
        library.bind.restype = ctypes.c_void_p
        return functools.partial(library.run, ctypes.c_void_p(library.bind(raw.parameters)))


class SimulatedDriver(StandIn):
    def __init__(self):
        self._lock = threading.RLock()
        self._cubins, self._modules, self._blocks, self._open = {}, {}, [], np.empty(0, np.uint8)
        self._queues = collections.defaultdict(collections.deque)  # by stream; the legacy one has the default's
        self._queues[1] = self._queues[0]
        self._events, self._graphs, self._strict = {}, [], False
        super().__init__()
        assemble, compile_module = nvrtc.cubins, self.cupy.cuda.compiler._compile_module_with_cache

        def cubins(plan):
            made = assemble(plan)
            for name, text in plan.kernels:
                self._cubins[image_at(made[name].image)] = f"{plan.prelude}\n{text}", name
            return made

        def compiled_module(source, *args, **kwargs):
            module = compile_module(source, *args, **kwargs)
            self._modules[module.ptr] = CupyKernel(self.cupy, source)
            return module

        nvrtc.cubins, self.cupy.cuda.compiler._compile_module_with_cache = cubins, compiled_module

    def answer(self, call, data):
        with self._lock:
            return super().answer(call, data)

    # Memory and modules

    def on_block(self, start, size):
        bisect.insort(self._blocks, (start, size))

    def on_malloc(self, thread_mode):
        return CAPTURE_UNSUPPORTED if self._strict and thread_mode != RELAXED else 0

    def blocks_at(self, addresses):
        before = [(at, self._blocks[bisect.bisect(self._blocks, (at + 1,)) - 1]) for at in addresses if self._blocks]
        return {(start, size) for at, (start, size) in before if start <= at < start + size}

    def open_bytes(self, count):
        """States for the simulator, which allow any access."""
        if count > len(self._open):
            self._open = np.full(count, abi.READABLE | abi.WRITABLE, np.uint8)
        return self._open

    def on_load(self, image, module):
        if found := self._cubins.get(image_at(image)):
            self._modules[module] = OwnKernel(self, *found)

    def on_unload(self, device, module):
        self._modules.pop(module, None)

    # Streams

    def _enqueue(self, stream, work):
        (self._graphs[-1] if stream and stream == self.get("capturing") else self._queues[stream]).append(work)

    def on_new_stream(self, non_blocking):
        handle = max(self._queues) + 1
        self._queues[handle] = collections.deque() if non_blocking else self._queues[0]
        return handle

    def on_launch(self, raw):
        module, name = raw.function[0].module, raw.function[0].name.decode()
        run = self._modules[module].bind(raw)

        def work():
            assert module in self._modules, f"{name} was unloaded before it ran"
            run()

        self._enqueue(raw.stream, work)

    def on_fill(self, stream, to, value, size):
        self._enqueue(stream, lambda: ctypes.memset(to, value, size))

    def on_copy(self, stream, to, source, size):
        """Pageable memory is read at once, and written before the call returns."""
        content = source if self.blocks_at([source]) else ctypes.string_at(source, size)
        self._enqueue(stream, lambda: ctypes.memmove(to, content, size))
        return 0 if self.blocks_at([to]) else self.on_synchronize(stream)

    def on_synchronize(self, stream):
        if stream and stream == self.get("capturing"):
            return CAPTURE_UNSUPPORTED
        while self._queues[stream]:
            self._queues[stream].popleft()()
        return 0

    def on_synchronize_device(self):
        return max(map(self.on_synchronize, list(self._queues)))

    def on_query_stream(self, stream):
        return NOT_READY if self._queues[stream] else 0

    def on_record(self, stream, event):
        queue, reached = self._queues[stream], []
        queue.append(lambda: reached.append(True))
        self._events[event] = queue, reached

    def on_query_event(self, event):
        return 0 if self._events[event][1] else NOT_READY

    def on_wait(self, stream, event):
        queue, reached = self._events[event]

        def catch_up():
            while not reached:
                queue.popleft()()

        self._enqueue(stream, catch_up)

    # Graphs

    def on_begin_capture(self, stream, mode):
        self._graphs.append([])
        self._strict = mode != RELAXED
        self.set(capturing=stream, capture=len(self._graphs))

    def on_end_capture(self):
        self.set(capturing=0)
        return len(self._graphs)

    def on_replay(self, stream, graph):
        self._queues[stream].extend(self._graphs[graph - 1])


def image_at(address):
    """A driver is told no length: an ELF file ends with its program headers or its section headers."""
    programs, sections, *counts = struct.unpack_from("QQ6x4H", ctypes.string_at(address, 64), 32)
    return ctypes.string_at(address, max(programs + counts[0] * counts[1], sections + counts[2] * counts[3]))
