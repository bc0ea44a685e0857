// torch's core reaches the current device, streams and events through this interface.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "memory.h"

namespace sim {

struct Event {
  Clock clock;
  int stream;
  std::chrono::steady_clock::time_point time;
};

inline int index_of(c10::Device device) {
  int index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < device_count(), "invalid device ordinal: there is no sim:", index);
  return index;
}

// To torch, every device's default stream has the id 0.
inline int id_of(const c10::Stream& stream) { return stream.id() ? stream.id() : stream.device_index(); }

inline c10::Stream as_stream(int device, int id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(SIM, device), id < MOST_DEVICES ? 0 : id);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Index = c10::DeviceIndex;

  c10::DeviceType type() const override { return SIM; }
  Index deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return Device(SIM, current_device); }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return Device(SIM, std::exchange(current_device, index_of(device)));
  }

  c10::Stream getStream(Device it) const override { return as_stream(index_of(it), current_streams[index_of(it)]); }
  c10::Stream getDefaultStream(Device device) const override { return as_stream(index_of(device), 0); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream getNewStream(Device device, int) const override {
    int index = index_of(device);
    Lock lock(mutex);
    streams.push_back({index});
    return as_stream(index, streams.size() - 1);
  }
  c10::Stream exchangeStream(c10::Stream it) const override {
    return as_stream(it.device_index(), std::exchange(current_streams[it.device_index()], id_of(it)));
  }
  bool queryStream(const c10::Stream& it) const override {
    return query(clock_of(id_of(it)), id_of(it), "Stream.query");
  }
  void synchronizeStream(const c10::Stream& it) const override {
    host_waits(clock_of(id_of(it)), id_of(it), "Stream.synchronize");
  }
  void synchronizeDevice(const Index it) const override {
    synchronize_device(index_of(Device(SIM, it)), "synchronize");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data.get(), id_of(stream));
  }

  void record(void** event, const c10::Stream& stream, const Index device, const c10::EventFlag) const override {
    TORCH_CHECK(device < 0 || device == stream.device_index(), "An event cannot be recorded on a second device.");
    Lock lock(mutex);
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {streams[id_of(stream)].clock, id_of(stream), std::chrono::steady_clock::now()};
  }
  void block(void* event, const c10::Stream& stream) const override {
    Lock lock(mutex);
    if (event) streams[id_of(stream)].clock.join(static_cast<Event*>(event)->clock);
  }
  bool queryEvent(void* event) const override {
    if (!event) return true;
    Event it = copy_of(event);
    return query(it.clock, it.stream, "Event.query");
  }
  void synchronizeEvent(void* event) const override {
    if (!event) return;
    Event it = copy_of(event);
    host_waits(it.clock, it.stream, "Event.synchronize");
  }
  double elapsedTime(void* start, void* end, const Index) const override {
    return std::chrono::duration<double, std::milli>(copy_of(end).time - copy_of(start).time).count();
  }
  void destroyEvent(void* event, const Index) const noexcept override { delete static_cast<Event*>(event); }

  static Event copy_of(void* event) {
    Lock lock(mutex);
    return *static_cast<Event*>(event);
  }
};

}  // namespace sim
