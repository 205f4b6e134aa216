#include "faults.h"

#include <atomic>

#include "settings.h"

static std::atomic<int> nccl_launches_completed;

static bool faults_have_begun() {
  return nccl_launches_completed >= settings::launches_before_fault();
}

void count_nccl_launch() {
  nccl_launches_completed++;
}

bool is_stuck(int gpu) {
  return settings::stuck_gpu() == gpu && faults_have_begun();
}

bool link_is_dead() {
  return settings::has_dead_link() && faults_have_begun();
}
