"""Puts recording_driver.c under CuPy, for the rest of the process. This leans on CuPy's internals."""

import atexit
import contextlib
import ctypes
import importlib
import inspect
import struct
import traceback
from pathlib import Path
from types import SimpleNamespace

from tc.runtime import toolchain

RECORDED = """getDevice getDeviceCount setDevice deviceGetAttribute deviceSynchronize malloc memset memsetAsync memcpy
memcpyAsync pointerGetMemoryType streamCreateWithFlags streamIsCapturing streamQuery streamSynchronize streamWaitEvent
streamBeginCapture streamEndCapture eventCreateWithFlags eventQuery eventRecord graphInstantiate graphLaunch"""
RUNTIME = {
    **{name: name for name in RECORDED.split()},
    "hostAlloc": "malloc",
    "streamCreateWithPriority": "streamCreateWithFlags",
    "_ensure_context": "ensureContext",
    **dict.fromkeys(
        ["free", "freeHost", "eventDestroy", "streamDestroy", "graphDestroy", "graphExecDestroy"], "ignored"
    ),
}
NOT_READY, LAUNCH_FAILED = 600, 719


class RawFunction(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("module", ctypes.c_ssize_t))


class RawLaunch(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.POINTER(RawFunction)),
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_ssize_t),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
    )


class StandIn:
    """Hands each call to the method `on_<call>`, if there is one. What that returns is the call's status."""

    def __init__(self):
        source = Path(__file__).with_suffix(".c").read_text()
        self.library = toolchain.load_library(source, "c", ["-Wl,-soname,libcuda.so.1"])
        self._listener = ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_char_p, ctypes.c_void_p)(self._listen)
        listener = ctypes.c_void_p.in_dll(self.library, "listener")
        listener.value = ctypes.cast(self._listener, ctypes.c_void_p).value
        atexit.register(setattr, listener, "value", None)  # CuPy unloads its modules after Python has gone
        self.owner = 0  # the device of any address that is looked up

        # Other modules copy these pointers when they are imported, so this must come before `import cupy`.
        runtime = importlib.import_module("cupy_backends.cuda.api.runtime")
        ctypes.c_void_p.in_dll(self.library, "runtime_error").value = id(runtime.CUDARuntimeError)
        self._attributes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_ssize_t)(
            lambda address: runtime.PointerAttributes(self.owner, address, 0, 2)
        )
        exported = runtime.__pyx_capi__  # older releases lack a few
        stand_ins = {name: self.library[f"tc_{stand_in}"] for name, stand_in in RUNTIME.items() if name in exported}
        repoint = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
        for name, stand_in in (stand_ins | {"pointerGetAttributes": self._attributes}).items():
            repoint(("PyCapsule_SetPointer", ctypes.pythonapi))(exported[name], ctypes.cast(stand_in, ctypes.c_void_p))
        runtime.setDevice = self.set_device
        for name in ("getDevice", "getDeviceCount", "deviceGetAttribute"):
            setattr(runtime, name, stand_ins[name])
        self.cupy = importlib.import_module("cupy")

    def set_device(self, device):
        ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_int)(("tc_setDevice", self.library))(device)

    def get(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def set(self, **variables):
        for name, value in variables.items():
            ctypes.c_int.in_dll(self.library, name).value = value

    def _listen(self, call, data):
        try:
            return self.answer(call.decode(), data) or 0
        except Exception:  # it cannot pass through C
            traceback.print_exc()
            return LAUNCH_FAILED

    def answer(self, call, data):
        if call == "launch":
            return self.on_launch(RawLaunch.from_address(data))
        handler = getattr(self, f"on_{call.replace(' ', '_')}", lambda: 0)
        return handler(*(ctypes.c_ssize_t * len(inspect.signature(handler).parameters)).from_address(data))


class Driver(StandIn):
    """Only records. `layout` has the struct format of each kernel parameter; `effect` plays the kernel's part."""

    def __init__(self):
        self.order = []
        super().__init__()
        self.reset()

    def reset(self):
        self.launches, self.loads, self.order, self.layout, self.effect = [], [], [], "", None
        self.owner, self.idle = 0, True  # whether events are done
        self.set(capturing=0, launch_error=0)
        self.set_device(0)

    @contextlib.contextmanager
    def capture(self, stream):
        self.set(capturing=stream, capture=self.get("capture") + 1)
        try:
            yield
        finally:
            self.set(capturing=0)

    def calls(self, *kinds):
        """Those of some kinds since this was last asked, each with its stream."""
        found, self.order = [call for call in self.order if call[0] in kinds], []
        return found

    def stream(self, pointer):
        return self.cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, pointer)))

    def answer(self, call, data):
        if call != "launch":
            self.order.append((call, ctypes.c_ssize_t.from_address(data).value))
        return super().answer(call, data)

    def on_load(self, image):
        self.loads.append(ctypes.string_at(image, 4))

    def on_fill(self, stream, to, value, size):
        ctypes.memset(to, value, size)

    def on_copy(self, stream, to, source, size):
        ctypes.memmove(to, source, size)

    def on_query_event(self):
        return 0 if self.idle else NOT_READY

    def on_launch(self, raw):
        fields = enumerate(self.layout.split())
        args = [x for n, f in fields for x in struct.unpack(f, ctypes.string_at(raw.parameters[n], struct.calcsize(f)))]
        name, device = raw.function[0].name.decode(), self.library.tc_getDevice()
        self.launches.append(
            SimpleNamespace(name=name, sizes=raw.sizes[:], stream=raw.stream, device=device, args=args)
        )
        self.order.append(("launch", raw.stream))
        if self.effect:
            self.effect(*args)
