// The faults that a job can ask for.
#pragma once

// Counts a completed NCCL launch of this process. STANDIN_FAULT_AFTER is compared with that count.
void count_nccl_launch();

bool is_stuck(int gpu);
bool link_is_dead();
