// Device memory and pinned memory. Both are the host's, and cost nothing until they are written.
#pragma once

bool is_device_memory(const void* pointer);
