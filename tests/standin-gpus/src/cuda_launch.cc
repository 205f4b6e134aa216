// Launching kernels. A kernel takes time on its stream and computes nothing, unless torch_kernels.cc knows it.

#include <cstdio>
#include <map>
#include <mutex>
#include <vector>

#include "api.h"
#include "hardware.h"
#include "host.h"
#include "settings.h"
#include "torch_kernels.h"

// The start of cudaLaunchConfig_t in CUDA 13.
struct LaunchConfiguration {
  Dim3 grid;
  Dim3 block;
  size_t shared_bytes;
  StreamHandle stream;
};

// cudaFuncAttributes, as in CUDA 13.0 and 13.2.
struct FunctionAttributes {
  size_t memory_sizes[3];
  int max_threads_per_block;
  int registers;
  int ptx_version;
  int binary_version;
  int others[26];
};

constexpr int REGISTERS_PER_THREAD = 32;
constexpr int BLOCKS_PER_MULTIPROCESSOR = THREADS_PER_MULTIPROCESSOR / THREADS_PER_BLOCK;

static thread_local std::vector<LaunchConfiguration> pushed_configurations;

static std::mutex kernel_names_mutex;
// Mangled names, by the address of the kernel's host stub. Never destroyed: threads outlive main().
static auto& kernel_names = *new std::map<const void*, const char*>;

static const char* name_of_kernel(const void* function) {
  std::lock_guard lock(kernel_names_mutex);
  auto found = kernel_names.find(function);
  return found == kernel_names.end() ? "" : found->second;
}

API int cudaLaunchKernel(const void* function, Dim3 grid, Dim3 /*block*/, void** arguments, size_t /*shared_bytes*/,
                         StreamHandle handle) {
  const char* name = name_of_kernel(function);
  if (settings::traces_kernels()) {
    fprintf(stderr, "standin-gpus: kernel %s\n", name);
  }
  KernelLaunch launch{name, grid, arguments};
  if (std::optional<double> duration_s = sleep_duration_s(launch)) {
    enqueue_kernel(stream_of(handle), Load::spin, *duration_s);
  } else {
    enqueue_kernel(stream_of(handle), Load::compute, KERNEL_DURATION_S, effect_of(launch));
  }
  return SUCCESS;
}

API int cudaLaunchKernelExC(const LaunchConfiguration* config, const void* function, void** arguments) {
  return cudaLaunchKernel(function, config->grid, config->block, arguments, config->shared_bytes, config->stream);
}

// ---- What torch asks about a kernel, to choose its grid

API int cudaFuncGetAttributes(FunctionAttributes* attributes) {
  *attributes = {};
  attributes->max_threads_per_block = THREADS_PER_BLOCK;
  attributes->registers = REGISTERS_PER_THREAD;
  attributes->ptx_version = 10 * CAPABILITY_MAJOR + CAPABILITY_MINOR;
  attributes->binary_version = attributes->ptx_version;
  return SUCCESS;
}

API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = BLOCKS_PER_MULTIPROCESSOR;
  return SUCCESS;
}

ALWAYS_SUCCEEDS(cudaFuncSetAttribute)

// ---- What nvcc 13 has a library call when it is loaded

API void* __cudaRegisterFatBinary(void* binary) {
  return binary;
}

API void __cudaRegisterFunction(void* /*binary*/, const void* function, char* /*device_function*/, const char* name) {
  std::lock_guard lock(kernel_names_mutex);
  kernel_names[function] = name;
}

ALWAYS_SUCCEEDS(__cudaRegisterFatBinaryEnd)
ALWAYS_SUCCEEDS(__cudaUnregisterFatBinary)
ALWAYS_SUCCEEDS(__cudaRegisterVar)
ALWAYS_SUCCEEDS(__cudaInitModule)

// ---- What nvcc 13 makes of `kernel<<<...>>>(...)`

API int __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, StreamHandle stream) {
  pushed_configurations.push_back({grid, block, shared_bytes, stream});
  return SUCCESS;
}

API int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, StreamHandle* stream) {
  LaunchConfiguration config = pushed_configurations.back();
  pushed_configurations.pop_back();
  *grid = config.grid;
  *block = config.block;
  *shared_bytes = config.shared_bytes;
  *stream = config.stream;
  return SUCCESS;
}

API int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return SUCCESS;
}

API int __cudaLaunchKernel(const void* kernel, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes,
                           StreamHandle stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
