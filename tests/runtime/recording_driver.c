// Stands in for libcuda.so.1, and for the few runtime calls that CuPy makes around a launch. Memory is the host's.
// No kernel runs: each launch is handed to the test, which reads what it would have been given.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef void (*Listener)(const char* call, const void* data);
Listener listener;
void* (*none)(void);  // a new reference to None, which Cython's functions return
int capturing, capture, capture_mode;  // the stream that is recording, the number of its graph, and 2 if relaxed
int launch_error, modules, starts;
_Thread_local int device, has_context;

typedef struct { char* name; int device, dynamic_shared; } Function;
typedef struct { Function* function; unsigned sizes[7]; intptr_t stream; void** parameters; } Launch;

int cuInit(unsigned flags) { starts++; return 100; }
int cuGetErrorName(int e, const char** text) {
  *text = e == 201 ? "CUDA_ERROR_INVALID_CONTEXT" : "CUDA_ERROR_LAUNCH_FAILED";
  return 0;
}
int cuGetErrorString(int e, const char** text) { *text = "planted"; return 0; }
int cuModuleLoadData(void** module, const char* image) {
  listener("load", image);
  *module = malloc(1);
  modules++;
  return 0;
}
int cuModuleUnload(void* module) { listener("unload", &(intptr_t){device}); modules--; return 0; }
int cuModuleGetFunction(Function** function, void* module, const char* name) {
  *function = malloc(sizeof(Function));
  **function = (Function){strdup(name), device, 48 << 10};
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
  listener("launch", &(Launch){f, {gx, gy, gz, bx, by, bz, shared}, stream, parameters});
  return 0;
}
int cuTensorMapEncodeTiled(uint64_t* map, int type, unsigned rank, uint64_t address, uint64_t* dims, uint64_t* strides,
                           unsigned* box, unsigned* steps, int interleave, int swizzle, int promotion, int fill) {
  uint64_t fields[16] = {type, rank, address, dims[0], dims[1], strides[0], box[0], box[1], steps[0], steps[1],
                         interleave, swizzle, fill, [15] = 0xE0D};
  memcpy(map, fields, sizeof fields);
  return (uintptr_t)map % 128 != 0;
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
void* tc_setDevice(int number) { device = number; has_context = 1; return none(); }
void* tc_ensureContext(void) { has_context = 1; return none(); }
void* tc_ignored(void) { return none(); }
void* tc_malloc(size_t size) {
  if (capturing) listener("malloc", &(intptr_t){capture_mode});
  return memset(aligned_alloc(512, (size + 511) / 512 * 512), 0xFF, size);
}
void* tc_memset(void* to, int value, size_t size) { memset(to, value, size); return none(); }
void* tc_memcpy(void* to, void* from, size_t size) { memcpy(to, from, size); return none(); }
void* tc_memcpyAsync(void* to, void* from, size_t size, int kind, intptr_t stream) {
  listener("copy", &stream);
  return tc_memcpy(to, from, size);
}
void* tc_streamSynchronize(intptr_t stream) { listener("synchronize", &stream); return none(); }
void* tc_deviceSynchronize(void) { listener("synchronize device", &(intptr_t){device}); return none(); }
intptr_t tc_eventCreateWithFlags(void) { return 1; }
void* tc_eventRecord(intptr_t event, intptr_t stream) { listener("record", &stream); return none(); }
void* tc_streamWaitEvent(intptr_t stream) { listener("wait", &stream); return none(); }
