// How the library exports NVIDIA's entry points.
//
// No NVIDIA header is used. Each file declares the few constants and layouts that it needs, and says whose they are.
// An entry point may leave out trailing parameters that it ignores, which the x86-64 calling convention allows.
#pragma once

#define API extern "C" __attribute__((visibility("default")))

// CUDA, cuBLAS, NCCL and NVML all give success this number.
constexpr int SUCCESS = 0;

// Defines an entry point that has nothing to do here.
#define ALWAYS_SUCCEEDS(name) \
  API int name() {            \
    return SUCCESS;           \
  }
