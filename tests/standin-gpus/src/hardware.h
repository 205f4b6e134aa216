// What the pretend GPUs say that they are. The figures are an H100's.
//
// Throughout, a "gpu" is a physical number, as NVML counts. A "device" is an index into CUDA_VISIBLE_DEVICES.
#pragma once

#include <string_view>

constexpr int MAX_GPUS = 8;
constexpr const char* GPU_NAME = "NVIDIA Stand-in";
constexpr const char* DRIVER_VERSION = "580.95.05";
constexpr int CUDA_VERSION = 13000;

// A UUID is these two with the GPU's number between them.
constexpr std::string_view UUID_PREFIX = "GPU-5a5a5a0";
constexpr std::string_view UUID_SUFFIX = "-5a5a-5a5a-5a5a-5a5a5a5a5a5a";

constexpr int FIRST_PCI_BUS = 0xe0;
constexpr int CLOCK_MHZ = 1980;
constexpr int CAPABILITY_MAJOR = 9;
constexpr int CAPABILITY_MINOR = 0;
constexpr int MULTIPROCESSORS = 132;
constexpr int WARP_SIZE = 32;
constexpr int THREADS_PER_BLOCK = 1024;
constexpr int THREADS_PER_MULTIPROCESSOR = 2048;
constexpr int SHARED_BYTES_PER_BLOCK = 49152;
