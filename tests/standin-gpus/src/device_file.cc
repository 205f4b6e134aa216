#include "device_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <string_view>

#include "api.h"
#include "machine.h"

void hold_device_file() {
  open(shared_path("dev/nvidia-uvm").c_str(), O_RDONLY | O_CLOEXEC);
}

// Replaces libc's in every program under the launcher, so it must not allocate or rely on a constructor.
API ssize_t readlink(const char* path, char* buffer, size_t size) noexcept {
  ssize_t length = readlinkat(AT_FDCWD, path, buffer, size);
  const char* folder = getenv("STANDIN_DIR");
  if (length < 0 || !folder) {
    return length;
  }
  std::string_view target(buffer, length);
  if (!target.starts_with(folder)) {
    return length;
  }
  target.remove_prefix(strlen(folder));
  if (!target.starts_with("/dev/nvidia")) {
    return length;
  }
  memmove(buffer, target.data(), target.size());
  return target.size();
}
