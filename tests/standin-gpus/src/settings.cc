#include "settings.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "hardware.h"

namespace settings {

constexpr int DEFAULT_GPU_COUNT = 2;
constexpr double DEFAULT_MEMORY_GIB = 16;
constexpr int64_t GIB = 1 << 30;

static double number(const char* name, double fallback) {
  const char* text = getenv(name);
  return text ? atof(text) : fallback;
}

static bool is_on(const char* name) {
  return number(name, 0) != 0;
}

std::string shared_folder() {
  const char* folder = getenv("STANDIN_DIR");
  if (!folder) {
    fputs("standin-gpus: STANDIN_DIR is not set; use the launcher\n", stderr);
    abort();
  }
  return folder;
}

int gpu_count() {
  return std::min<int>(number("STANDIN_GPUS", DEFAULT_GPU_COUNT), MAX_GPUS);
}

int64_t gpu_memory_bytes() {
  return number("STANDIN_MEMORY_GB", DEFAULT_MEMORY_GIB) * GIB;
}

static HostWait read_host_wait() {
  const char* text = getenv("STANDIN_WAIT");
  std::string_view choice = text ? text : "yield";
  if (choice == "yield") {
    return HostWait::yield;
  }
  if (choice == "sleep") {
    return HostWait::sleep;
  }
  return HostWait::spin;
}

HostWait host_wait() {
  static const HostWait value = read_host_wait();
  return value;
}

bool traces_kernels() {
  static const bool value = is_on("STANDIN_TRACE");
  return value;
}

std::optional<int> stuck_gpu() {
  static const int value = number("STANDIN_STUCK_GPU", -1);
  if (value < 0) {
    return std::nullopt;
  }
  return value;
}

// The dead link is a peer-to-peer one, so NCCL's usual workaround avoids it.
bool has_dead_link() {
  static const bool value = is_on("STANDIN_DEAD_LINK") && !is_on("NCCL_P2P_DISABLE");
  return value;
}

int launches_before_fault() {
  static const int value = number("STANDIN_FAULT_AFTER", 0);
  return value;
}

bool lacks_preemption() {
  static const bool value = is_on("STANDIN_NO_PREEMPTION");
  return value;
}

}  // namespace settings
