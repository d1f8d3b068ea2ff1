// Lets the host's compiler build one of CuPy's elementwise kernels, for a grid of one thread.
#include <cassert>
#include <cmath>
#include <cstddef>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll

using std::abs, std::isinf, std::isnan, std::max, std::min, std::signbit;
constexpr struct { int x; } threadIdx{0}, blockIdx{0}, blockDim{1}, gridDim{1};

inline long long clock64() {
  static long long now;
  return now += 1 << 20;
}

// The arguments are copied at the launch, and the kernel runs later.
template <class... Parameters>
std::function<void()>* bound(void (*kernel)(Parameters...), void** at) {
  return new std::function<void()>([kernel, values = std::tuple<Parameters...>{*(Parameters*)*at++...}] {
    std::apply(kernel, values);
  });
}

#define EXPORT(kernel)                                                       \
  extern "C" void* bind(void** parameters) { return bound(kernel, parameters); } \
  extern "C" void run(std::function<void()>* work) { (*work)(); }
