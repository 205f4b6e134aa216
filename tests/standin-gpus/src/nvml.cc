// NVML's view of the machine. Layouts and numbers are those of nvml.h in CUDA 13.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string>

#include "api.h"
#include "hardware.h"
#include "machine.h"
#include "settings.h"

constexpr int NVML_INVALID_ARGUMENT = 2;
constexpr int NVML_NOT_SUPPORTED = 3;
constexpr int NVML_INSUFFICIENT_SIZE = 7;

// A GPU that waits draws 125 W, as was measured on an H200. One that computes draws 575 W.
constexpr unsigned IDLE_MILLIWATTS = 75'000;
constexpr unsigned MILLIWATTS_PER_BUSY_PERCENT = 500;
constexpr unsigned MILLIWATTS_PER_COMPUTE_PERCENT = 4'500;
constexpr unsigned POWER_LIMIT_MILLIWATTS = 700'000;

constexpr unsigned NOT_A_MIG_INSTANCE = 0xffffffff;

// An nvmlDevice_t. It is the GPU's number plus one, so that it is never null.
using NvmlDevice = intptr_t;

struct NvmlPciInfo {
  char short_bus_id[16];
  unsigned domain;
  unsigned bus;
  unsigned device;
  unsigned device_id;
  unsigned subsystem_id;
  char bus_id[32];
};

struct NvmlUtilization {
  unsigned gpu_percent;
  unsigned memory_percent;
};

struct NvmlMemory {
  int64_t total_bytes;
  int64_t free_bytes;
  int64_t used_bytes;
};

struct NvmlProcess {
  int pid;
  int64_t memory_bytes;
  unsigned gpu_instance;
  unsigned compute_instance;
};

static NvmlDevice nvml_handle_of(int gpu) {
  return gpu + 1;
}

static int gpu_of(NvmlDevice handle) {
  return handle - 1;
}

// One reading, summed over the processes that use the GPU.
static int total_percent(NvmlDevice handle, std::atomic<int> GpuUser::*reading) {
  int total = 0;
  for (GpuUser* user : users_of(gpu_of(handle))) {
    total += user->*reading;
  }
  return std::min(total, 100);
}

static int write_text(char* buffer, unsigned size, const std::string& text) {
  snprintf(buffer, size, "%s", text.c_str());
  return SUCCESS;
}

// ---- The system

ALWAYS_SUCCEEDS(nvmlInit)
ALWAYS_SUCCEEDS(nvmlInit_v2)
ALWAYS_SUCCEEDS(nvmlInitWithFlags)
ALWAYS_SUCCEEDS(nvmlShutdown)

API const char* nvmlErrorString(int /*error*/) {
  return "Not supported by the stand-in";
}

API int nvmlSystemGetDriverVersion(char* buffer, unsigned size) {
  return write_text(buffer, size, DRIVER_VERSION);
}

API int nvmlSystemGetCudaDriverVersion(int* version) {
  *version = CUDA_VERSION;
  return SUCCESS;
}

API int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  return nvmlSystemGetCudaDriverVersion(version);
}

// ---- Which GPUs there are

API int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = settings::gpu_count();
  return SUCCESS;
}

API int nvmlDeviceGetHandleByIndex_v2(int gpu, NvmlDevice* handle) {
  if (gpu >= settings::gpu_count()) {
    return NVML_INVALID_ARGUMENT;
  }
  *handle = nvml_handle_of(gpu);
  return SUCCESS;
}

API int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, NvmlDevice* handle) {
  unsigned bus;
  if (sscanf(bus_id, "%*x:%x", &bus) != 1) {
    return NVML_INVALID_ARGUMENT;
  }
  *handle = nvml_handle_of(bus - FIRST_PCI_BUS);
  return SUCCESS;
}

API int nvmlDeviceGetName(NvmlDevice, char* buffer, unsigned size) {
  return write_text(buffer, size, GPU_NAME);
}

API int nvmlDeviceGetUUID(NvmlDevice handle, char* buffer, unsigned size) {
  std::string uuid(UUID_PREFIX);
  uuid += std::to_string(gpu_of(handle));
  uuid += UUID_SUFFIX;
  return write_text(buffer, size, uuid);
}

API int nvmlDeviceGetPciInfo_v3(NvmlDevice handle, NvmlPciInfo* info) {
  uint8_t bus = FIRST_PCI_BUS + gpu_of(handle);
  *info = {};
  info->bus = bus;
  snprintf(info->short_bus_id, sizeof info->short_bus_id, "0000:%02X:00.0", bus);
  snprintf(info->bus_id, sizeof info->bus_id, "00000000:%02X:00.0", bus);
  return SUCCESS;
}

// ---- Readings

API int nvmlDeviceGetUtilizationRates(NvmlDevice handle, NvmlUtilization* utilization) {
  utilization->gpu_percent = total_percent(handle, &GpuUser::busy_percent);
  // Memory is busy for half of the time spent computing, rounded up so that any computing shows.
  utilization->memory_percent = (total_percent(handle, &GpuUser::compute_percent) + 1) / 2;
  return SUCCESS;
}

API int nvmlDeviceGetPowerUsage(NvmlDevice handle, unsigned* milliwatts) {
  *milliwatts = IDLE_MILLIWATTS;
  *milliwatts += MILLIWATTS_PER_BUSY_PERCENT * total_percent(handle, &GpuUser::busy_percent);
  *milliwatts += MILLIWATTS_PER_COMPUTE_PERCENT * total_percent(handle, &GpuUser::compute_percent);
  return SUCCESS;
}

API int nvmlDeviceGetEnforcedPowerLimit(NvmlDevice, unsigned* milliwatts) {
  *milliwatts = POWER_LIMIT_MILLIWATTS;
  return SUCCESS;
}

API int nvmlDeviceGetClockInfo(NvmlDevice, int /*clock*/, unsigned* megahertz) {
  *megahertz = CLOCK_MHZ;
  return SUCCESS;
}

API int nvmlDeviceGetMemoryInfo(NvmlDevice handle, NvmlMemory* memory) {
  memory->total_bytes = settings::gpu_memory_bytes();
  memory->used_bytes = used_memory_bytes(gpu_of(handle));
  memory->free_bytes = memory->total_bytes - memory->used_bytes;
  return SUCCESS;
}

API int nvmlDeviceGetComputeRunningProcesses_v3(NvmlDevice handle, unsigned* count, NvmlProcess* processes) {
  std::vector<GpuUser*> users = users_of(gpu_of(handle));
  unsigned capacity = *count;
  *count = users.size();
  if (users.size() > capacity) {
    return NVML_INSUFFICIENT_SIZE;
  }
  for (size_t index = 0; index < users.size(); index++) {
    processes[index] = {users[index]->pid, users[index]->memory_bytes, NOT_A_MIG_INSTANCE, NOT_A_MIG_INSTANCE};
  }
  return SUCCESS;
}

// ---- Torch 2.14 to 2.16 look these up before they word an out-of-memory error.

API int nvmlDeviceGetComputeRunningProcesses(NvmlDevice, unsigned* count) {
  *count = 0;
  return SUCCESS;
}

API int nvmlDeviceGetNvLinkRemoteDeviceType() {
  return NVML_NOT_SUPPORTED;
}

API int nvmlDeviceGetNvLinkRemotePciInfo_v2() {
  return NVML_NOT_SUPPORTED;
}

API int nvmlDeviceGetGpuFabricInfoV() {
  return NVML_NOT_SUPPORTED;
}
