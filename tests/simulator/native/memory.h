// Device memory is host memory that remembers which streams have touched which of its bytes.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "clocks.h"

namespace sim {

constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr int64_t CAPACITY = int64_t(16) << 30;
constexpr size_t ALIGNMENT = 512;
constexpr int POISON = 0xFF;  // This is NaN in every floating-point type.

struct Span {
  char* begin;
  int64_t size;
  int64_t is_written;

  bool overlaps(const Span& other) const { return begin < other.begin + other.size && other.begin < begin + size; }
  bool covers(const Span& other) const { return begin <= other.begin && other.begin + other.size <= begin + size; }
};

struct Access {
  Span span;
  int stream;
  int64_t tick;
  const std::string* name;
};

struct Block {
  int64_t size;
  int stream;
  std::vector<Access> accesses;
  std::set<int> recorded_streams;
};

inline auto& blocks = *new std::map<char*, Block>;
inline int64_t peaks[MOST_DEVICES];

// NCCL may still be using these, so they are released once nothing is in flight.
inline auto& freed_early = *new std::vector<char*>;

inline Block* block_at(const void* address) {
  auto after = blocks.upper_bound((char*)address);
  if (after == blocks.begin()) return nullptr;
  auto& [begin, block] = *--after;
  return address < begin + block.size ? &block : nullptr;
}

inline const std::string* interned(const std::string& name) {
  static auto& names = *new std::set<std::string>;
  return &*names.insert(name).first;
}

inline bool comes_before(const Access& access, const Clock& clock) {
  return access.tick <= std::max(clock[access.stream], host[access.stream]);
}

// Put work on a stream, and raise if it races with work on another. The lock must be held.
inline void enqueue(Lock& lock, int stream, const std::string& name, const std::vector<Span>& spans) {
  Clock& clock = streams[stream].clock;
  for (const Span& span : spans) {
    Block* block = block_at(span.begin);
    for (size_t index = 0; block && index < block->accesses.size(); ++index) {
      Access earlier = block->accesses[index];
      if (!(span.is_written || earlier.span.is_written) || !span.overlaps(earlier.span)) continue;
      if (comes_before(earlier, clock)) continue;
      lock.unlock();
      std::string text = c10::str(
          "At ", python_line(), ", ", name, span.is_written ? " writes" : " reads", " memory on stream ", stream,
          ", which has not waited for its ", earlier.span.is_written ? "writer" : "reader", ", ", *earlier.name,
          " on stream ", earlier.stream, ".");
      report_violation(text);
      TORCH_CHECK(false, text);
    }
  }
  int64_t tick = clock.advance(stream);
  for (const Span& span : spans) {
    if (Block* block = block_at(span.begin)) {
      std::erase_if(block->accesses, [&](const Access& it) {
        bool is_superseded = span.is_written || (it.stream == stream && !it.span.is_written);
        return it.tick <= host[it.stream] || (is_superseded && span.covers(it.span));
      });
      block->accesses.push_back({span, stream, tick, interned(name)});
    }
  }
}

inline void record_stream(const void* address, int stream) {
  Lock lock(mutex);
  if (Block* block = block_at(address)) block->recorded_streams.insert(stream);
}

// A caching allocator would hand the memory straight back to the stream that it was allocated on.
inline void free_on_device(void* address) {
  Lock lock(mutex);
  auto node = blocks.extract((char*)address);
  Block& block = node.mapped();
  ledger().allocated[streams[block.stream].device] -= block.size;
  bool is_in_flight = false;
  const Access* unawaited = nullptr;
  for (const Access& it : block.accesses) {
    is_in_flight |= in_flight.count(it.stream);
    if (!block.recorded_streams.count(it.stream) && !comes_before(it, streams[block.stream].clock)) unawaited = &it;
  }
  if (is_in_flight) freed_early.push_back((char*)address);
  lock.unlock();
  if (unawaited && Py_IsInitialized()) {
    report_violation(c10::str(
        "At ", python_line(), ", memory of stream ", block.stream, " is freed without record_stream, while ",
        *unawaited->name, " on stream ", unawaited->stream, " may still use it."));
  }
  if (is_in_flight) return;
  memset(address, POISON, block.size);
  asm volatile("" ::: "memory");  // Or the compiler would drop a write to memory that is about to be freed.
  free(address);
}

// As in CUDA, CUDA_VISIBLE_DEVICES is read for the last time when a device is first used.
inline std::string* visible_at_start = nullptr;

inline const char* visible_devices() {
  if (visible_at_start) return visible_at_start->c_str();
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  return listed ? listed : "0,1,2,3";
}

inline int device_count() {
  std::string_view listed = visible_devices();
  return listed.empty() ? 0 : std::min<int>(MOST_DEVICES, 1 + std::count(listed.begin(), listed.end(), ','));
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t requested) override {
    c10::Device device(SIM, current_device);
    if (!requested) return {nullptr, device};
    int64_t size = (requested + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    Lock lock(mutex);
    if (!visible_at_start) visible_at_start = new std::string(visible_devices());
    Ledger& book = ledger();
    bool is_struck = book.allocations_until_failure > 0 && !--book.allocations_until_failure;
    if (is_struck) book.has_failed = true;
    if (is_struck || book.allocated[current_device] + size > CAPACITY) {
      lock.unlock();
      TORCH_CHECK_WITH(OutOfMemoryError, false, device, " is out of memory. Tried to allocate ", size, " bytes.");
    }
    char* address = static_cast<char*>(memset(aligned_alloc(ALIGNMENT, size), POISON, size));
    // The memory may have just been freed by work that is still queued on this stream.
    int stream = current_streams[current_device];
    Access reuse{{address, size, true}, stream, streams[stream].clock[stream], interned("the memory's previous use")};
    blocks[address] = {size, stream, {reuse}, {}};
    peaks[current_device] = std::max(peaks[current_device], book.allocated[current_device] += size);
    note(ALLOCATION, current_device, stream, "", size);
    return {address, address, free_on_device, device};
  }

  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_stream(data.get(), stream.id() ? stream.id() : stream.device_index());
  }
  void emptyCache(c10::MempoolId_t) override { synchronize_device(current_device, "empty_cache"); }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override { peaks[device] = ledger().allocated[device]; }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return {CAPACITY - ledger().allocated[device], CAPACITY};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = ledger().allocated[device];
    stats.allocated_bytes[0].peak = stats.reserved_bytes[0].peak = peaks[device];
    return stats;
  }
};

inline auto& pinned_sizes = *new std::map<char*, size_t>;

inline bool is_pinned(const void* address) {
  Lock lock(mutex);
  auto after = pinned_sizes.upper_bound((char*)address);
  return after != pinned_sizes.begin() && (--after, address < after->first + after->second);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t requested) override {
    size_t size = (requested / ALIGNMENT + 1) * ALIGNMENT;
    char* address = static_cast<char*>(memset(aligned_alloc(ALIGNMENT, size), POISON, size));
    Lock lock(mutex);
    pinned_sizes[address] = size;
    return {address, address, release, c10::DeviceType::CPU};
  }

  static void release(void* address) {
    Lock lock(mutex);
    pinned_sizes.erase((char*)address);
    free(address);
  }

  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
};

inline auto& device_allocator = *new DeviceAllocator;
inline auto& pinned_allocator = *new PinnedAllocator;

}  // namespace sim
