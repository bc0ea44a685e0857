// A CPU kernel computes on aliases, which are CPU tensors over the very memory of the simulated ones.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "guard.h"

namespace sim {

using at::Tensor;

inline bool is_simulated(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == SIM; }

// Return the bytes from a tensor's first element to its last.
inline Span span_of(const Tensor& tensor, bool is_written) {
  if (!tensor.numel()) return {nullptr, 0, false};
  int64_t size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return {(char*)tensor.const_data_ptr(), size, is_written};
}

inline Tensor laid_out_like(const Tensor& model, c10::Storage storage) {
  auto key = storage.device_type() == SIM ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU;
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

inline void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = device_allocator.allocate(size);
  if (int64_t kept = std::min(size, storage.nbytes())) {
    int stream = current_streams[current_device];
    Lock lock(mutex);
    enqueue(lock, stream, "resize_", {{(char*)storage.data(), kept, false}, {(char*)data.get(), kept, true}});
    block_until_reached(lock, streams[stream].clock);
    memcpy(data.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

// These are the aliases of one kernel's arguments.
struct Aliases {
  struct Pair {
    Tensor simulated, alias;
    bool is_written;
  };

  std::vector<Pair> pairs;
  std::vector<Span> spans;
  std::map<c10::StorageImpl*, c10::Storage> storages;

  Tensor of(const Tensor& tensor, bool is_written) {
    if (!is_simulated(tensor)) return tensor;
    const c10::Storage& own = tensor.storage();
    c10::Storage& storage = storages[own.unsafeGetStorageImpl()];
    if (!storage) {
      c10::DataPtr data(const_cast<void*>(own.data()), c10::DeviceType::CPU);
      storage = c10::Storage({}, own.nbytes(), std::move(data), c10::GetAllocator(c10::DeviceType::CPU), true);
    }
    spans.push_back(span_of(tensor, is_written));
    // Some kernels ask whether two of their arguments are the same tensor.
    for (size_t index = 0; pairs.size() < 8 && index < pairs.size(); ++index) {
      if (pairs[index].simulated.is_same(tensor)) return pairs[index].is_written |= is_written, pairs[index].alias;
    }
    pairs.push_back({tensor, laid_out_like(tensor, storage), is_written});
    return pairs.back().alias;
  }

  // Give the tensors that the kernel has written whatever shapes and room it has given their aliases.
  void adopt_resizes() {
    for (auto& [simulated, alias, is_written] : pairs) {
      if (!is_written) continue;
      if (const c10::Storage& grown = alias.storage(); grown.data() != simulated.storage().data()) {
        if (grown.nbytes() > simulated.storage().nbytes()) resize_storage(simulated.storage(), grown.nbytes());
        memcpy(simulated.storage().mutable_data(), grown.data(), grown.nbytes());
      }
      if (alias.sizes() != simulated.sizes() || alias.strides() != simulated.strides()) {
        simulated.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
        spans.push_back(span_of(simulated, true));
      }
    }
  }

  // Return a kernel's result as a tensor on the current device.
  Tensor result(const Tensor& found) {
    if (!found.defined()) return found;
    TORCH_CHECK_NOT_IMPLEMENTED(found.layout() == at::kStrided && !found.is_nested(), "This result is not dense.");
    for (Pair& pair : pairs) {
      if (pair.alias.is_same(found)) return pair.simulated;
    }
    for (Pair& pair : pairs) {
      if (pair.alias.is_alias_of(found)) return laid_out_like(found, pair.simulated.storage());
    }
    Span span = found._is_zerotensor() ? Span{nullptr, int64_t(found.nbytes())} : span_of(found, false);
    size_t offset = found.storage_offset() * found.itemsize();
    Tensor made = laid_out_like(found, c10::Storage({}, offset + span.size, &device_allocator, true));
    if (!span.size) return made;
    char* target = (char*)made.storage().mutable_data() + offset;
    span.begin ? memcpy(target, span.begin, span.size) : memset(target, 0, span.size);
    spans.push_back({target, span.size, true});
    return made;
  }
};

// The kernels that run on aliases must not be seen by autograd or by the CPU's autocast.
struct OnHost {
  static inline thread_local int depth = 0;
  c10::impl::ExcludeDispatchKeyGuard guard{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};

  OnHost() { ++depth; }
  ~OnHost() { --depth; }
};

}  // namespace sim
