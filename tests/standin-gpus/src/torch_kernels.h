// The few kernels of torch's that do something here. They are known by their mangled names.
#pragma once

#include <optional>
#include <string_view>

#include "host.h"

struct Dim3 {
  unsigned x;
  unsigned y;
  unsigned z;
};

struct KernelLaunch {
  std::string_view name;
  Dim3 grid;
  void** arguments;  // Valid only until the launch returns, so an effect copies what it needs.

  bool name_has(std::string_view part) const {
    return name.find(part) != name.npos;
  }

  template <class Type>
  const Type& argument(int index) const {
    return *static_cast<const Type*>(arguments[index]);
  }
};

// How long the kernel spins, if it is that of torch.cuda._sleep.
std::optional<double> sleep_duration_s(const KernelLaunch& launch);

// What the kernel writes when it runs. Empty for all but those that torch's object collectives branch on.
Effect effect_of(const KernelLaunch& launch);
