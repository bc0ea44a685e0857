// This file registers the simulator with torch, and holds the functions that Python calls through ctypes.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <pthread.h>
#include <torch/library.h>

#include "autocast.h"
#include "copies.h"

namespace sim {

using c10::DispatchKey;
using torch::CppFunction;

// Python can only construct generators, so this makes the constructor hand out the default ones.
thread_local bool wants_default_generators = false;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count(); }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& it, size_t size) const override { resize_storage(it, size); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device < 0 ? current_device : device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return wants_default_generators ? default_generator(device) : at::make_generator<Generator>(device);
  }
  at::Device getDeviceFromPtr(void* address) const override {
    Lock lock(mutex);
    Block* block = block_at(address);
    return at::Device(SIM, block ? streams[block->stream].device : current_device);
  }
};

const c10::DispatchKeySet DENSE(DispatchKey::PrivateUse1);

c10::Device device_in(const IValue& value) { return value.isNone() ? c10::Device(SIM) : value.toDevice(); }
at::ScalarType dtype_in(const IValue& value) { return c10::dtype_or_default(value.toOptional<at::ScalarType>()); }

void empty(const OperatorHandle&, Stack* stack) {
  std::vector<IValue> it = torch::jit::pop(*stack, 6);
  c10::DeviceGuard guard(device_in(it[3]));
  auto format = it[5].toOptional<at::MemoryFormat>();
  stack->push_back(
      Tensor(at::detail::empty_generic(it[0].toDimVector(), &device_allocator, DENSE, dtype_in(it[1]), format)));
}

void empty_strided(const OperatorHandle&, Stack* stack) {
  std::vector<IValue> it = torch::jit::pop(*stack, 6);
  c10::DeviceGuard guard(device_in(it[4]));
  auto sizes = it[0].toDimVector(), strides = it[1].toDimVector();
  stack->push_back(Tensor(at::detail::empty_strided_generic(sizes, strides, &device_allocator, DENSE, dtype_in(it[2]))));
}

void set_to_nothing(const OperatorHandle&, Stack* stack) {
  const Tensor& tensor = stack->back().toTensor();
  c10::DeviceGuard guard(tensor.device());
  tensor.set_(c10::Storage({}, 0, &device_allocator, true), 0, {0}, {});
}

// The CPU's kernel may allocate, which must happen on the tensor's device.
void rearrange(const OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard guard((stack->end() - op.schema().arguments().size())->toTensor().device());
  run_directly(op, stack);
}

void record_tensor(const OperatorHandle&, Stack* stack) {
  std::vector<IValue> it = torch::jit::pop(*stack, 2);
  record_stream(it[0].toTensor().storage().data(), id_of(it[1].toStream()));
}

// Sparse tensors are made of dense ones, on which most of the CPU's sparse kernels work through other operators.
void run_sparse(const OperatorHandle& op, Stack* stack) {
  std::optional<c10::Device> device;
  for (const IValue& it : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (it.isDevice() && it.toDevice().type() == SIM) device = it.toDevice();
    if (it.isTensor() && is_simulated(it.toTensor()) && !device) device = it.toTensor().device();
  }
  c10::OptionalDeviceGuard guard(device);
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::SparseCPU), stack);
}

// This is for the sparse kernels that insist on the CPU, and whose result is dense anyway.
void run_densely(const OperatorHandle& op, Stack* stack) {
  for (auto it = stack->end() - op.schema().arguments().size(); it != stack->end(); ++it) {
    map_tensors(*it, [](const Tensor& tensor) { return tensor.to_dense(); });
  }
  run_on_aliases(op, stack);
}

torch::Library& library(const char* space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

template <c10::KernelFunction::BoxedKernelFunction* function>
CppFunction boxed() {
  return CppFunction::makeFromBoxedFunction<function>();
}

void register_kernels() {
  torch::Library& aten = library("aten", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", boxed<empty>());
  aten.impl("empty_strided", boxed<empty_strided>());
  aten.impl("set_", boxed<set_to_nothing>());
  aten.impl("record_stream", boxed<record_tensor>());
  aten.impl("copy_", TORCH_FN(copy));
  for (const char* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_", "is_set_to",
        "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"}) {
    aten.impl(name, boxed<rearrange>());
  }
  torch::Library& sparse = library("aten", DispatchKey::SparsePrivateUse1);
  // A generic decomposition would take precedence over the fallback, where CUDA has a single kernel.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& it : dispatcher.getAllOpNames()) {
    std::optional<OperatorHandle> op = dispatcher.findSchema(it);
    if (!op || !it.name.starts_with("aten::")) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::SparseCPU)) {
      sparse.impl(c10::toString(it).c_str(), it.name == "aten::addmm" ? boxed<run_densely>() : boxed<run_sparse>());
    }
    if (op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) continue;
    bool is_decomposed = op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
    bool is_one_kernel = op->hasKernelForDispatchKey(DispatchKey::CPU) || it.name.starts_with("aten::_foreach_") ||
        it.name == "aten::convolution" || it.name == "aten::convolution_backward";
    if (is_decomposed && is_one_kernel) aten.impl(c10::toString(it).c_str(), boxed<run_on_aliases>());
  }
  library("_", DispatchKey::PrivateUse1).fallback(boxed<run_on_aliases>());
  library("_", DispatchKey::AutocastPrivateUse1).fallback(CppFunction::makeFallthrough());
}

}  // namespace sim

using namespace sim;

extern "C" {

void sim_install(const char* ledgers) {
  folder = ledgers;
  c10::impl::registerDeviceGuard(SIM, new Guard);
  c10::SetAllocator(SIM, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_kernels();
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(), own_ledger = nullptr; });
}

void sim_autocast(const char* name, int policy) {
  static torch::Library& aten = library("aten", DispatchKey::AutocastPrivateUse1);
  CppFunction (*const makers[])() = {
      boxed<run_autocast<LOWER_PRECISION>>, boxed<run_autocast<FLOAT32>>, boxed<run_autocast<FLOAT32_RESULT>>,
      boxed<run_autocast<WIDEST>>};
  aten.impl(name, makers[policy]());
}

const char* sim_visible_devices() { return visible_devices(); }
int sim_device_count() { return device_count(); }
int sim_is_in_kernel() { return OnHost::depth; }
void sim_want_default_generators(int wants) { wants_default_generators = wants; }
void sim_report_violation(const char* text) { report_violation(text); }

void sim_note_communicator(int stream) {
  std::string line = python_line();
  Lock lock(mutex);
  nccl_streams.push_back(stream);
  note(COMMUNICATOR, streams[stream].device, stream, "", 0, line);
}

// Put an NCCL operation on a stream, and return what it races with, if anything. The memory is safe to free.
const char* sim_issue(int stream, const char* name, int64_t bytes, const Span* first, int count) {
  static thread_local std::string race;
  std::string line = python_line();
  Lock lock(mutex);
  try {
    enqueue(lock, stream, name, {first, first + count});
  } catch (const c10::Error& error) {
    return (race = error.what_without_backtrace()).c_str();
  }
  for (const Span* span = first; span < first + count; ++span) {
    if (Block* block = block_at(span->begin)) block->recorded_streams.insert(stream);
  }
  in_flight[stream].push_back(streams[stream].clock);
  ++ledger().in_flight;
  note(TRANSFER, streams[stream].device, stream, name, bytes, line);
  return nullptr;
}

// Tell whether the oldest operation of a stream has no other stream's operation left to wait for.
int sim_can_start(int stream) {
  Lock lock(mutex);
  return is_reached(in_flight[stream].front(), stream);
}

void sim_finish(int stream) {
  Lock lock(mutex);
  in_flight[stream].pop_front();
  if (in_flight[stream].empty()) in_flight.erase(stream);
  for (; in_flight.empty() && !freed_early.empty(); freed_early.pop_back()) free(freed_early.back());
  --ledger().in_flight;
  progress.notify_all();
}

// Block, whatever signals come, until another thread has set a flag.
void sim_block_until_set(const volatile char* flag) {
  while (!*flag) usleep(500);
}
}
