// Autocast casts the arguments of an operator by the policy that it has on CUDA.
#pragma once

#include "kernels.h"

// The header that declares these would triple the time to compile.
namespace at::autocast {
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, c10::DeviceType device_type);
TORCH_API ScalarType get_autocast_dtype(c10::DeviceType device_type);
}  // namespace at::autocast

namespace sim {

enum Policy { LOWER_PRECISION, FLOAT32, FLOAT32_RESULT, WIDEST };

inline bool is_castable(const Tensor& it) {
  return is_simulated(it) && it.is_floating_point() && it.scalar_type() != at::kDouble;
}

template <Policy policy>
void run_autocast(const OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastPrivateUse1);
  const auto& formals = op.schema().arguments();
  IValue* arguments = stack->data() + stack->size() - formals.size();
  at::ScalarType dtype = policy == FLOAT32 ? at::kFloat : at::autocast::get_autocast_dtype(SIM);
  for (size_t index = 0; policy == WIDEST && index < formals.size(); ++index) {
    map_tensors(arguments[index], [&](const Tensor& it) {
      if (is_castable(it) && it.scalar_type() == at::kFloat) dtype = at::kFloat;
      return it;
    });
  }
  for (size_t index = 0; index < formals.size(); ++index) {
    if (policy != FLOAT32_RESULT) {
      map_tensors(arguments[index], [&](const Tensor& it) { return at::autocast::cached_cast(dtype, it, SIM); });
    } else if (formals[index].name() == "dtype" && arguments[index].isNone() && is_castable(arguments[0].toTensor())) {
      arguments[index] = at::kFloat;
    }
  }
  op.callBoxed(stack);
}

}  // namespace sim
