// Copies follow CUDA's rules for which streams wait, and for when the host does.
#pragma once

#include "kernels.h"

namespace sim {

inline void copy_on_host(const Tensor& target, const Tensor& source) {
  OnHost on_host;
  target.copy_(source);
}

// The copy runs on the source's current stream, after the target's, which then waits for it.
inline void start_between_devices(const Tensor& target, const Tensor& source, const std::vector<Span>& spans) {
  int from = current_streams[source.device().index()], to = current_streams[target.device().index()];
  Lock lock(mutex);
  streams[from].clock.join(streams[to].clock);
  enqueue(lock, from, "device-to-device", spans);
  streams[to].clock.join(streams[from].clock);
  note(TRANSFER, source.device().index(), from, "device-to-device", target.nbytes(), target.device().str());
  block_until_reached(lock, streams[from].clock);
}

inline void copy_with_host(const Tensor& target, const Tensor& source, Aliases& aliases, bool non_blocking) {
  const bool is_to_host = !is_simulated(target);
  const Tensor &on_host = is_to_host ? target : source, to = aliases.of(target, true), from = aliases.of(source, false);
  const std::string name = is_to_host ? "device-to-host" : "host-to-device", line = python_line();
  const int stream = current_streams[current_device];
  const Span span = span_of(on_host, false);
  const bool lags = non_blocking && is_pinned(span.begin) && on_host.is_non_overlapping_and_dense();

  std::vector<PinnedCopy> settled;
  Lock lock(mutex);
  enqueue(lock, stream, name, aliases.spans);
  note(TRANSFER, current_device, stream, name, on_host.nbytes(), line);
  const Clock clock = streams[stream].clock;
  block_until_reached(lock, clock);
  // Pinned memory may go up and down on one stream without the host ever waiting.
  auto is_touched = [&](const PinnedCopy& it) {
    return (it.is_to_host || is_to_host) && span.overlaps({it.address, int64_t(it.bytes.size())});
  };
  if (std::any_of(pinned_copies.begin(), pinned_copies.end(), is_touched)) settled = settle_pinned_copies(clock);
  lock.unlock();

  copy_on_host(to, from);
  if (lags) {
    std::string bytes(span.begin, span.size);
    PinnedCopy copy{stream, clock[stream], is_to_host, on_host.storage(), span.begin, std::move(bytes), line};
    if (is_to_host) memset(span.begin, POISON, span.size);
    lock.lock();
    pinned_copies.push_back(std::move(copy));
  } else if (is_to_host || !non_blocking) {  // A non-blocking copy from pageable memory is staged at once.
    host_waits(clock, stream, name);
  }
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (source._is_zerotensor()) return target.zero_();
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (!target.numel() || target.is_meta() || target.is_same(source)) return target;
  c10::DeviceGuard guard(is_simulated(source) ? source.device() : target.device());
  Aliases aliases;
  if (!is_simulated(target) || !is_simulated(source)) {
    copy_with_host(target, source, aliases, non_blocking);
    return target;
  }
  const Tensor to = aliases.of(target, true), from = aliases.of(source, false);
  if (target.device() != source.device()) {
    start_between_devices(target, source, aliases.spans);
  } else {
    bool is_memcpy = target.dtype() == source.dtype() && target.sizes() == source.sizes() && target.is_contiguous() &&
        source.is_contiguous();
    launch("copy_", is_memcpy ? std::nullopt : std::optional(target.scalar_type()), aliases.spans);
  }
  copy_on_host(to, from);
  return target;
}

}  // namespace sim
