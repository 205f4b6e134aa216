#include "scheduler.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "clock.h"
#include "device_file.h"
#include "hardware.h"
#include "settings.h"

constexpr const char* THREAD_NAME = "cuda-EvtHandlr";  // That of one of the real driver's threads.
constexpr double SAMPLE_PERIOD_S = 0.2;                // NVML's readings are over a period, and lag by it.
constexpr double SHORT_KERNEL_S = 1e-3;                // A shorter one may come and go between two polls.

// Streams are polled often while tasks complete, and seldom once none has for a while, so that a hang costs little.
constexpr double FAST_POLL_S = 2e-4;
constexpr double SLOW_POLL_S = 5e-3;
constexpr double SLOW_DOWN_AFTER_S = 0.05;

// What holds the streams of one device, at one poll.
struct Activity {
  bool is_busy = false;
  bool computes = false;
  bool waits_in_nccl = false;
};

// How one device has spent the current sampling period.
struct TimeSpent {
  double busy_s = 0;
  double compute_s = 0;
};

struct Scheduler {
  std::mutex mutex;
  std::condition_variable has_new_task;
  std::vector<Stream*> streams;
  std::array<std::atomic<Context*>, MAX_GPUS> contexts = {};
  std::array<TimeSpent, MAX_GPUS> time_spent = {};
  double last_completion_s = 0;
};

static Scheduler& scheduler = *new Scheduler;  // Never destroyed: its thread outlives main().

// Whether another process's NCCL kernel keeps this one's kernels off the GPU.
static bool is_shut_out(int device) {
  if (!settings::lacks_preemption() || scheduler.contexts[device].load()->user->waits_in_nccl) {
    return false;
  }
  for (GpuUser* user : users_of(visible_gpus()[device])) {
    if (user->waits_in_nccl) {
      return true;
    }
  }
  return false;
}

// Completes the tasks that can complete, and returns the load of the one that then holds the stream.
static Load advance_stream(Stream* stream, std::unique_lock<std::mutex>& lock) {
  while (!stream->queue.empty()) {
    Task& task = stream->queue.front();
    if (task.load != Load::none && is_shut_out(stream->device)) {
      return Load::none;
    }
    double ends_at_s = std::max(stream->free_at_s, task.issued_at_s) + task.duration_s;
    if (now_s() < ends_at_s) {
      return task.load;
    }

    lock.unlock();  // Hosts may go on launching during a long copy.
    bool has_finished = !task.try_to_finish || task.try_to_finish();
    lock.lock();
    if (!has_finished) {
      return task.load;
    }

    if (task.load == Load::compute && task.duration_s < SHORT_KERNEL_S) {
      scheduler.time_spent[stream->device].compute_s += task.duration_s;
    }
    scheduler.last_completion_s = now_s();
    // Timed kernels follow one another without a gap, however late this thread gets to them.
    stream->free_at_s = task.duration_s > 0 ? ends_at_s : scheduler.last_completion_s;
    stream->queue.pop_front();
    stream->completed++;
  }
  return Load::none;
}

static std::array<Activity, MAX_GPUS> advance_all_streams(std::unique_lock<std::mutex>& lock) {
  std::array<Activity, MAX_GPUS> activities;
  // By index, since a host may add a stream while the lock is released.
  for (size_t index = 0; index < scheduler.streams.size(); index++) {
    Stream* stream = scheduler.streams[index];
    Load load = advance_stream(stream, lock);
    Activity& activity = activities[stream->device];
    activity.is_busy |= load != Load::none;
    activity.computes |= load == Load::compute;
    activity.waits_in_nccl |= load == Load::nccl;
  }
  return activities;
}

static double poll_interval_s() {
  auto is_empty = [](Stream* stream) { return stream->queue.empty(); };
  if (std::all_of(scheduler.streams.begin(), scheduler.streams.end(), is_empty)) {
    return SAMPLE_PERIOD_S;
  }
  if (now_s() - scheduler.last_completion_s < SLOW_DOWN_AFTER_S) {
    return FAST_POLL_S;
  }
  return SLOW_POLL_S;
}

static void record_activity(int device, Activity activity, double elapsed_s) {
  context_of(device).user->waits_in_nccl = activity.waits_in_nccl;
  if (activity.is_busy) {
    scheduler.time_spent[device].busy_s += elapsed_s;
  }
  if (activity.computes) {
    scheduler.time_spent[device].compute_s += elapsed_s;
  }
}

// Gives NVML its readings for the period that has just ended.
static void publish_utilization(int device, double period_s) {
  TimeSpent& spent = scheduler.time_spent[device];
  GpuUser* user = context_of(device).user;
  user->compute_percent = std::lround(100 * spent.compute_s / period_s);
  user->busy_percent = std::lround(100 * std::max(spent.busy_s, spent.compute_s) / period_s);
  spent = {};
}

static void run_scheduler() {
  pthread_setname_np(pthread_self(), THREAD_NAME);
  std::unique_lock lock(scheduler.mutex);
  double period_began_s = now_s();
  double last_poll_s = now_s();
  while (true) {
    std::array<Activity, MAX_GPUS> activities = advance_all_streams(lock);
    scheduler.has_new_task.wait_for(lock, std::chrono::duration<double>(poll_interval_s()));

    double poll_s = now_s();
    bool period_has_ended = poll_s - period_began_s >= SAMPLE_PERIOD_S;
    for (int device = 0; device < MAX_GPUS; device++) {
      if (!has_context(device)) {
        continue;
      }
      record_activity(device, activities[device], poll_s - last_poll_s);
      if (period_has_ended) {
        publish_utilization(device, poll_s - period_began_s);
      }
    }
    last_poll_s = poll_s;
    if (period_has_ended) {
      period_began_s = poll_s;
    }
  }
}

bool has_context(int device) {
  return scheduler.contexts[device] != nullptr;
}

static void create_context(int device) {
  std::lock_guard lock(scheduler.mutex);
  if (has_context(device)) {
    return;  // Another thread was first.
  }
  if (scheduler.streams.empty()) {
    hold_device_file();
    std::thread(run_scheduler).detach();
  }
  Stream* default_stream = new Stream{device};
  scheduler.streams.push_back(default_stream);
  scheduler.contexts[device] = new Context{add_user(visible_gpus().at(device)), default_stream};
}

Context& context_of(int device) {
  if (!has_context(device)) {
    create_context(device);
  }
  return *scheduler.contexts[device];
}

Stream* create_stream(int device) {
  context_of(device);
  std::lock_guard lock(scheduler.mutex);
  return scheduler.streams.emplace_back(new Stream{device});
}

std::vector<Stream*> streams_of(int device) {
  std::lock_guard lock(scheduler.mutex);
  std::vector<Stream*> found;
  for (Stream* stream : scheduler.streams) {
    if (stream->device == device) {
      found.push_back(stream);
    }
  }
  return found;
}

void schedule(Stream* stream, Task task) {
  std::lock_guard lock(scheduler.mutex);
  task.issued_at_s = now_s();
  stream->queue.push_back(std::move(task));
  stream->issued++;
  if (stream->queue.size() == 1) {
    scheduler.has_new_task.notify_one();
  }
}
