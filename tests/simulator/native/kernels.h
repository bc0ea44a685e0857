// Every operator on a simulated device is checked, counted, and then computed by its CPU kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "aliases.h"
#include "generators.h"

namespace sim {

using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

inline std::string name_of(const OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return name.substr(name.find("::") + 2);
}

// Replace each tensor in an argument or a result, which may be a list.
template <class Function>
void map_tensors(IValue& value, Function function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList mapped(value.toList().elementType());
    for (const IValue& item : value.toListRef()) mapped.push_back(item.isTensor() ? function(item.toTensor()) : item);
    value = mapped;
  }
}

// CUDA loads a kernel when it is first launched, for which it waits for the whole device.
inline void launch(const std::string& name, std::optional<at::ScalarType> variant, const std::vector<Span>& spans) {
  static auto& loaded = *new std::set<std::tuple<int, const std::string*, at::ScalarType>>;
  int stream = current_streams[current_device];
  Lock lock(mutex);
  if (variant && loaded.emplace(current_device, interned(name), *variant).second) block_while_nccl_spins(lock);
  enqueue(lock, stream, name, spans);
  note(KERNEL, current_device, stream, name);
  ledger().ring[(ledger().length - 1) % LEDGER_ENTRIES].overlapped = unawaited_operations(streams[stream].clock);
  block_until_reached(lock, streams[stream].clock);
}

inline void wait_for_current_stream(const std::string& name) {
  host_waits(clock_of(current_streams[current_device]), current_streams[current_device], name);
}

// BatchNorm's kernels update the running statistics without saying so in their schemas.
inline bool writes_running_statistics(const std::string& name, c10::ArrayRef<IValue> arguments) {
  return name.starts_with("batch_norm_gather_stats") || (name == "native_batch_norm" && arguments[5].toBool());
}

// Tell whether the host must see the data, to return it or to know the shape of the result.
inline bool needs_host(const OperatorHandle& op, const std::string& name, c10::ArrayRef<IValue> arguments) {
  if (name == "index" || name == "_index_put_impl_") {
    for (const IValue& index : arguments[1].toListRef()) {
      if (!index.isTensor() || !is_simulated(index.toTensor()) || index.toTensor().scalar_type() != at::kBool) continue;
      bool is_a_fill = name != "index" && arguments[2].toTensor().is_cpu() && arguments[1].toListRef().size() == 1;
      return !is_a_fill;
    }
    return false;
  }
  if (name == "repeat_interleave") return arguments.back().isNone();
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// This is for operators that only rearrange metadata, whose CPU kernels work on any device.
inline void run_directly(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

inline void run_on_aliases(const OperatorHandle& op, Stack* stack) {
  const auto& formals = op.schema().arguments();
  const std::string name = name_of(op);
  const size_t first = stack->size() - formals.size();
  const c10::ArrayRef<IValue> arguments(stack->data() + first, formals.size());

  std::optional<c10::Device> device, stranger;
  at::ScalarType variant = at::ScalarType::Undefined;
  for (size_t index = 0; index < formals.size(); ++index) {
    IValue argument = arguments[index];
    bool is_written = formals[index].alias_info() && formals[index].alias_info()->isWrite();
    bool may_be_on_host = formals[index].name().ends_with("_lengths") || argument.isOptionalTensorList();
    if (argument.isDevice() && argument.toDevice().type() == SIM && !device) {
      device = c10::Device(SIM, index_of(argument.toDevice()));
    }
    map_tensors(argument, [&](const Tensor& it) {
      if (!it.defined() || (it.is_cpu() && (may_be_on_host || (!it.dim() && !is_written)))) return it;
      if (!device && is_simulated(it)) device = it.device(), variant = it.scalar_type();
      if (it.device() != device) stranger = it.device();
      return it;
    });
  }
  if (stranger && name.starts_with("_foreach_")) return run_directly(op, stack);  // That takes a tensor at a time.
  if (!device) device = c10::Device(SIM, current_device);  // Only a generator is simulated.
  TORCH_CHECK(
      !stranger, "Expected all tensors to be on the same device, but ", name, " got ", *device, " and ", *stranger);
  c10::DeviceGuard guard(*device);

  Aliases aliases;
  const bool waits = needs_host(op, name, arguments), updates = writes_running_statistics(name, arguments);
  for (size_t index = 0; index < formals.size(); ++index) {
    IValue& argument = (*stack)[first + index];
    const c10::Argument& formal = formals[index];
    bool is_written = formal.alias_info() ? formal.alias_info()->isWrite() : updates && formal.name().starts_with("run");
    if (formal.name() == "generator") {
      at::Generator own = argument.isNone() ? default_generator(current_device) : argument.toGenerator();
      argument = Generator::of(own.unsafeGetGeneratorImpl()).for_next_kernel();
    } else if (argument.isDevice()) {
      argument = c10::Device(c10::DeviceType::CPU);
    } else if (argument.isOptionalTensorList()) {  // Indices on the host are copied to the device.
      map_tensors(argument, [&](const Tensor& it) {
        return aliases.of(it.defined() && it.is_cpu() ? it.to(*device) : it, false);
      });
    } else {
      map_tensors(argument, [&](const Tensor& it) { return aliases.of(it, is_written); });
    }
  }
  launch(name, variant, aliases.spans);
  aliases.spans.clear();
  {
    OnHost on_host;
    run_directly(op, stack);
  }
  aliases.adopt_resizes();
  for (size_t index = first; index < stack->size(); ++index) {
    map_tensors((*stack)[index], [&](const Tensor& it) { return aliases.result(it); });
  }
  if (!aliases.spans.empty()) {
    Lock lock(mutex);
    enqueue(lock, current_streams[current_device], name, aliases.spans);
  }
  if (waits) wait_for_current_stream(name == "_local_scalar_dense" ? "item" : name);
}

}  // namespace sim
