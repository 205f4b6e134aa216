// NCCL's kernels: pairing the ranks' calls and moving their data. This runs on the scheduler's thread.
#pragma once

#include <vector>

#include "nccl_types.h"

// Takes each call of one launch as far as it can go without waiting. Returns whether all are done.
bool advance_calls(std::vector<Call>& calls);
