// The one target of JAX's foreign function interface. It hands a call's addresses to tc/api/jax_calls.py.
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// Returns 0, or else leaves its message.
typedef int (*Callback)(const char* step, void* const* addresses, void* stream, char* message, int room);
static Callback callback;

extern "C" void tc_connect(Callback given) { callback = given; }

static ffi::Error run(void* stream, std::string_view step, ffi::RemainingArgs given, ffi::RemainingRets results) {
  std::vector<void*> addresses;
  for (size_t n = 0; n < given.size(); n++) addresses.push_back(given.get<ffi::AnyBuffer>(n)->untyped_data());
  for (size_t n = 0; n < results.size(); n++) addresses.push_back((*results.get<ffi::AnyBuffer>(n))->untyped_data());
  char message[4096] = "";
  bool failed = callback(std::string(step).c_str(), addresses.data(), stream, message, sizeof message);
  return failed ? ffi::Error::InvalidArgument(message) : ffi::Error::Success();
}

static ffi::Error run_on_host(std::string_view step, ffi::RemainingArgs given, ffi::RemainingRets results) {
  return run(nullptr, step, given, results);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(tc_on_cpu, run_on_host,
                              ffi::Ffi::Bind().Attr<std::string_view>("step").RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    tc_on_cuda, run,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().Attr<std::string_view>("step").RemainingArgs().RemainingRets());
