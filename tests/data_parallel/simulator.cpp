// What torch's core needs to know of the simulated devices: how many there are, and each thread's current device and
// streams. No work is asynchronous, so an event only notes which stream has waited for which.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

namespace {

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
constexpr int COUNT = 4;

thread_local DeviceIndex device = 0;
thread_local c10::StreamId streams[COUNT] = {};
std::atomic<c10::StreamId> newest{0};
std::atomic<c10::StreamId> awaited[COUNT];

DeviceIndex index_of(Device d) { return d.has_index() ? d.index() : device; }
Stream stream(DeviceIndex index, c10::StreamId id) { return Stream(Stream::UNSAFE, Device(TYPE, index), id); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return TYPE; }
  DeviceIndex deviceCount() const noexcept override { return COUNT; }
  Device getDevice() const override { return Device(TYPE, device); }
  void setDevice(Device d) const override { device = index_of(d); }
  void uncheckedSetDevice(Device d) const noexcept override { device = index_of(d); }
  Device exchangeDevice(Device d) const override { return Device(TYPE, std::exchange(device, index_of(d))); }

  Stream getStream(Device d) const override { return stream(index_of(d), streams[index_of(d)]); }
  Stream getDefaultStream(Device d) const override { return stream(index_of(d), 0); }
  Stream getNewStream(Device d, int) const override { return stream(index_of(d), ++newest); }
  Stream exchangeStream(Stream s) const override {
    return stream(s.device_index(), std::exchange(streams[s.device_index()], s.id()));
  }
  void record(void** event, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(s.id());
  }
  void block(void* event, const Stream& s) const override {
    awaited[s.device_index()] = reinterpret_cast<c10::StreamId>(event);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

extern "C" int last_awaited_stream(int index) { return awaited[index]; }
