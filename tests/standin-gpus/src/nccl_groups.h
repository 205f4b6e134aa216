// NCCL's groups. Nothing happens until the outermost ncclGroupEnd, and a call outside any group is a group of one.
#pragma once

#include "api.h"
#include "host.h"
#include "nccl_types.h"

API int ncclGroupStart();
API int ncclGroupEnd();

// Launches the call when the group ends.
int add_call_to_group(const Call& call);

// Blocks the host, when the group ends, until the condition holds.
int add_wait_to_group(Condition condition);
