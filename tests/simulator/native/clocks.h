// Work runs at once, but vector clocks track what would be certain to have finished if it ran asynchronously.
// Only NCCL's operations are really asynchronous, and whatever depends on an unfinished one blocks its thread.
#pragma once

#include <c10/core/Storage.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <set>
#include <vector>

#include "interpreter.h"
#include "ledger.h"

namespace sim {

// A clock holds, for each stream's id, how many of that stream's launches come before some point.
struct Clock {
  std::vector<int64_t> ticks;

  int64_t operator[](size_t stream) const { return stream < ticks.size() ? ticks[stream] : 0; }

  int64_t advance(size_t stream) {
    if (ticks.size() <= stream) ticks.resize(stream + 1);
    return ++ticks[stream];
  }

  // Take in another clock, and tell whether it had any news.
  bool join(const Clock& other) {
    bool has_news = false;
    if (ticks.size() < other.ticks.size()) ticks.resize(other.ticks.size());
    for (size_t stream = 0; stream < other.ticks.size(); ++stream) {
      if (other.ticks[stream] > ticks[stream]) ticks[stream] = other.ticks[stream], has_news = true;
    }
    return has_news;
  }
};

struct Stream {
  int device;
  Clock clock;
};

// The host's side of a non-blocking copy with pinned memory is settled once the copy is known to have finished.
struct PinnedCopy {
  int stream;
  int64_t tick;
  bool is_to_host;
  c10::Storage storage;
  char* address;
  std::string bytes, line;
};

// The first streams are the devices' default ones.
inline auto& streams = *new std::deque<Stream>{{0}, {1}, {2}, {3}};
inline Clock& host = *new Clock;
inline auto& pinned_copies = *new std::vector<PinnedCopy>;
inline auto& progress = *new std::condition_variable;

// These are the clocks of the unfinished NCCL operations, by their stream, oldest first.
inline auto& in_flight = *new std::map<int, std::deque<Clock>>;

inline thread_local int current_device = 0;
inline thread_local int current_streams[MOST_DEVICES] = {0, 1, 2, 3};

// Tell whether every NCCL operation that a clock includes has finished, apart from those of one stream.
inline bool is_reached(const Clock& clock, int except = -1) {
  for (auto& [stream, operations] : in_flight) {
    if (stream != except && clock[stream] >= operations.front()[stream]) return false;
  }
  return true;
}

inline auto& nccl_streams = *new std::vector<int>;

// Count the NCCL operations that have been issued and do not come before a point, which may thus run beside it.
inline int64_t unawaited_operations(const Clock& clock) {
  int64_t count = 0;
  for (int stream : nccl_streams) count += streams[stream].clock[stream] - std::max(clock[stream], host[stream]);
  return count;
}

// No signal ends this wait, as none ends a wait inside CUDA's driver.
inline void block_until_reached(Lock& lock, const Clock& clock) {
  if (is_reached(clock)) return;
  Clock goal = clock;
  lock.unlock();
  without_gil([&] {
    Lock inner(mutex);
    progress.wait(inner, [&] { return is_reached(goal); });
  });
  lock.lock();
}

inline void block_while_nccl_spins(Lock& lock) {
  Clock all;
  for (auto& [_, operations] : in_flight) all.join(operations.back());
  block_until_reached(lock, all);
}

// Return the copies that were settled, to be dropped without the lock, since freeing a storage may take the GIL.
inline std::vector<PinnedCopy> settle_pinned_copies(const Clock& clock) {
  std::vector<PinnedCopy> settled, left;
  for (PinnedCopy& copy : pinned_copies) (copy.tick <= clock[copy.stream] ? settled : left).push_back(std::move(copy));
  pinned_copies = std::move(left);
  for (PinnedCopy& copy : settled) {
    if (copy.is_to_host) {
      memcpy(copy.address, copy.bytes.data(), copy.bytes.size());
    } else if (memcmp(copy.address, copy.bytes.data(), copy.bytes.size())) {
      report_violation("Pinned memory was changed while the copy at " + copy.line + " may still have been reading it.");
    }
  }
  return settled;
}

// Make the host wait for a point on a stream. That counts as a host wait unless it knew of that point already.
inline void host_waits(Clock clock, int stream, const std::string& name) {
  std::vector<PinnedCopy> settled;
  Lock lock(mutex);
  block_until_reached(lock, clock);
  if (!host.join(clock)) return;
  settled = settle_pinned_copies(host);
  lock.unlock();
  std::string line = python_line();
  lock.lock();
  note(HOST_WAIT, streams[stream].device, stream, name, 0, line);
}

inline Clock clock_of(int stream) {
  Lock lock(mutex);
  return streams[stream].clock;
}

inline bool query(const Clock& clock, int stream, const std::string& name) {
  if (Lock lock(mutex); !is_reached(clock)) return false;
  host_waits(clock, stream, name);
  return true;
}

inline void synchronize_device(int device, const std::string& name) {
  Clock all;
  {
    Lock lock(mutex);
    for (Stream& stream : streams) {
      if (stream.device == device) all.join(stream.clock);
    }
    block_while_nccl_spins(lock);
  }
  host_waits(all, device, name);
}

}  // namespace sim
