// Stands in for libcuda.so.1, and for the runtime calls that CuPy makes around a launch. Memory is the host's.
// Nothing runs here: each call is handed to a listener, which reads what a device would have been given.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Python's, since the runtime calls are Cython's functions: they return None, or raise.
extern char _Py_NoneStruct;
void Py_IncRef(void*);
void* PyLong_FromLong(long);
void PyErr_SetObject(void*, void*);

intptr_t (*listener)(const char* call, const void* data);
void* runtime_error;                   // CuPy's class
int capturing, capture, capture_mode;  // the stream that is recording, the number of its graph, and 2 if relaxed
int launch_error, modules, starts;
_Thread_local int device, has_context;

#define TELL(call, ...) (listener ? listener(call, (intptr_t[]){__VA_ARGS__}) : 0)
#define MEMORY_BYTES (1ull << 33)

typedef struct { char* name; intptr_t module; int device, dynamic_shared; } Function;
typedef struct { Function* function; unsigned sizes[7]; intptr_t stream; void** parameters; } Launch;
// As the simulator reads it, and then the rest of what was asked for.
typedef struct {
  uint64_t address, strides[5], dims[5];
  uint32_t box[5], rank, swizzle, type, unusual, end;
} TensorMap;

static void* outcome(intptr_t status) {
  if (status) return PyErr_SetObject(runtime_error, PyLong_FromLong(status)), NULL;
  return Py_IncRef(&_Py_NoneStruct), &_Py_NoneStruct;
}

int cuInit(unsigned flags) { starts++; return 100; }  // no device: NVRTC and PyTorch then ask no more
int cuGetErrorName(int e, const char** text) {
  *text = e == 201 ? "CUDA_ERROR_INVALID_CONTEXT" : "CUDA_ERROR_LAUNCH_FAILED";
  return 0;
}
int cuGetErrorString(int e, const char** text) { *text = "planted"; return 0; }
int cuModuleLoadData(intptr_t* module, intptr_t image) {
  *module = (intptr_t)malloc(1);
  modules++;
  return TELL("load", image, *module);
}
int cuModuleUnload(intptr_t module) { modules--; return TELL("unload", device, module); }
int cuModuleGetFunction(Function** function, intptr_t module, const char* name) {
  *function = malloc(sizeof(Function));
  **function = (Function){strdup(name), module, device, 48 << 10};
  return has_context ? 0 : 201;
}
int cuFuncGetAttribute(int* value, int attribute, Function* f) {
  *value = f->dynamic_shared;
  return has_context ? attribute != 8 : 201;
}
int cuFuncSetAttribute(Function* f, int attribute, int value) { f->dynamic_shared = value; return attribute != 8; }
int cuLaunchKernel(Function* f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, intptr_t stream, void** parameters, void** extra) {
  if (launch_error || f->device != device || shared > f->dynamic_shared) return 719;
  return listener("launch", &(Launch){f, {gx, gy, gz, bx, by, bz, shared}, stream, parameters});
}
int cuTensorMapEncodeTiled(TensorMap* map, int type, unsigned rank, uint64_t address, uint64_t* dims, uint64_t* strides,
                           unsigned* box, unsigned* steps, int interleave, int swizzle, int promotion, int fill) {
  const uint64_t bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  *map = (TensorMap){address, .rank = rank, swizzle ? 16 << swizzle : 0, type, interleave | fill, 0xE0D};
  for (unsigned n = 0; n < 5; n++) {
    map->strides[n] = n == 0 ? bytes[type] : n < rank ? strides[n - 1] : 1;
    map->dims[n] = n < rank ? dims[n] : 1;
    map->box[n] = n < rank ? box[n] : 1;
    map->unusual |= n < rank && steps[n] != 1;
  }
  return (uintptr_t)map % 128 || address % 16;
}
int cuStreamGetCaptureInfo_v2(intptr_t stream, int* state, uint64_t* id, void* graph, void* nodes, void* count) {
  *state = stream == capturing;
  *id = capture;
  return graph || nodes || count;
}
int cuThreadExchangeStreamCaptureMode(int* mode) {
  int previous = capture_mode;
  capture_mode = *mode;
  *mode = previous;
  return 0;
}

int tc_getDevice(void) { return device; }
int tc_getDeviceCount(void) { return 2; }
int tc_deviceGetAttribute(int attribute, int number) {  // sm_90 and sm_80
  return attribute == 75 ? 9 - number : attribute == 16 ? 132 : 0;
}
int tc_pointerGetMemoryType(void) { return 0; }
int tc_streamIsCapturing(intptr_t stream) { return capturing && stream == capturing; }
void* tc_setDevice(int number) { device = number; has_context = 1; return outcome(0); }
void* tc_ensureContext(void) { has_context = 1; return outcome(0); }
void* tc_ignored(void) { return outcome(0); }
void* tc_malloc(size_t size) {
  if (size > MEMORY_BYTES) return outcome(2);
  void* block = memset(aligned_alloc(512, (size + 511) / 512 * 512), 0xFF, size);
  intptr_t status = capturing ? TELL("malloc", capture_mode) : 0;
  return status || (status = TELL("block", (intptr_t)block, size)) ? outcome(status) : block;
}
void* tc_memset(intptr_t to, int value, size_t size) { return outcome(TELL("fill", 0, to, value, size)); }
void* tc_memsetAsync(intptr_t to, int value, size_t size, intptr_t stream) {
  return outcome(TELL("fill", stream, to, value, size));
}
void* tc_memcpy(intptr_t to, intptr_t from, size_t size, int kind) {
  return outcome(TELL("copy", 0, to, from, size, kind));
}
void* tc_memcpyAsync(intptr_t to, intptr_t from, size_t size, int kind, intptr_t stream) {
  return outcome(TELL("copy", stream, to, from, size, kind));
}
void* tc_deviceSynchronize(void) { return outcome(TELL("synchronize device", device)); }
intptr_t tc_streamCreateWithFlags(unsigned flags) { return TELL("new stream", flags); }
void* tc_streamSynchronize(intptr_t stream) { return outcome(TELL("synchronize", stream)); }
void* tc_streamQuery(intptr_t stream) { return PyLong_FromLong(TELL("query stream", stream)); }
void* tc_streamWaitEvent(intptr_t stream, intptr_t event) { return outcome(TELL("wait", stream, event)); }
intptr_t tc_eventCreateWithFlags(void) { static intptr_t count; return ++count; }
void* tc_eventRecord(intptr_t event, intptr_t stream) { return outcome(TELL("record", stream, event)); }
void* tc_eventQuery(intptr_t event) { return PyLong_FromLong(TELL("query event", event)); }
void* tc_streamBeginCapture(intptr_t stream, int dispatch, int* optional) {
  return outcome(TELL("begin capture", stream, optional[1]));
}
intptr_t tc_streamEndCapture(intptr_t stream) { return TELL("end capture", stream); }
intptr_t tc_graphInstantiate(intptr_t graph) { return graph; }
void* tc_graphLaunch(intptr_t graph, intptr_t stream) { return outcome(TELL("replay", stream, graph)); }
