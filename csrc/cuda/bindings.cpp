// fastsess._cuda. Tensors arrive as addresses, so the module links no torch library.
#include <nanobind/nanobind.h>

#include <stdexcept>
#include <string>

#include "propagate.h"

namespace {

using namespace fastsess::cuda;

template <class T>
T* to_pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void gather(uintptr_t x, uintptr_t offsets, uintptr_t columns, uintptr_t values, uintptr_t rows, uintptr_t addend,
            uintptr_t out, uintptr_t chunk_sums, uintptr_t selected_mask, int64_t n_rows, int64_t n_entries,
            int64_t n_out, int64_t width, float alpha, float beta, int element, int device, uintptr_t stream) {
  const Gather g{to_pointer<void>(x),
                 to_pointer<int64_t>(offsets),
                 to_pointer<int64_t>(columns),
                 to_pointer<float>(values),
                 to_pointer<int64_t>(rows),
                 to_pointer<void>(addend),
                 to_pointer<void>(out),
                 to_pointer<float>(chunk_sums),
                 to_pointer<uint8_t>(selected_mask),
                 n_rows,
                 n_entries,
                 n_out,
                 width,
                 alpha,
                 beta};
  if (const char* error = launch_sparse_gather(g, static_cast<Element>(element), device, to_pointer<void>(stream))) {
    throw std::runtime_error(std::string("the CUDA kernel of propagate did not launch: ") + error);
  }
}

}  // namespace

NB_MODULE(_cuda, module) {
  module.attr("CHUNK") = kChunk;
  module.def("sparse_gather", gather);
  module.def("get_unsupported_reason", [](int device) {
    const char* reason = get_unsupported_reason(device);
    return reason ? reason : "";
  });
}
