// The STANDIN_* variables, which README.md describes. Each is read when first needed, so a job may set it for itself.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace settings {

enum class HostWait { yield, spin, sleep };

std::string shared_folder();
int gpu_count();
int64_t gpu_memory_bytes();
HostWait host_wait();
bool traces_kernels();

std::optional<int> stuck_gpu();
bool has_dead_link();
int launches_before_fault();
bool lacks_preemption();

}  // namespace settings
