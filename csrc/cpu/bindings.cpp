// The Python module of one instruction set. Kernels take torch tensors as pointers and shapes, and release the GIL.
#include <nanobind/nanobind.h>

#include <tuple>

#include "alignment.h"
#include "click_lstm.h"
#include "cross_entropy.h"
#include "diffusion_attention.h"
#include "feature_head.h"
#include "gather_dropout.h"
#include "gru_gates.h"
#include "linear.h"
#include "normalize.h"
#include "patch_transformer.h"
#include "position_pool.h"
#include "propagate.h"
#include "repeat_rows.h"
#include "sampled_softmax.h"
#include "session_attention.h"
#include "table_rows.h"
#include "topk.h"

namespace nb = nanobind;

namespace fastsess {
namespace {

nb::handle get_num_threads;

// Converts the Python arguments of a call to a kernel's parameter types, in order.
class ArgumentReader {
 public:
  explicit ArgumentReader(const nb::args& arguments) : arguments_(arguments) {}

  template <class T>
  T read_next() {
    return read(static_cast<T*>(nullptr));
  }
  void check_exhausted() const {
    if (position_ != arguments_.size()) throw nb::type_error("too many arguments for this build of the kernel");
  }

 private:
  const nb::args& arguments_;
  size_t position_ = 0;

  nb::handle pop_argument() {
    if (position_ == arguments_.size()) throw nb::type_error("too few arguments for this build of the kernel");
    return arguments_[position_++];
  }

  template <class Scalar>
  Scalar read(Scalar*) {
    return nb::cast<Scalar>(pop_argument());
  }

  template <class T>
  Array<T> read(Array<T>*) {
    const nb::handle tensor = pop_argument();
    Array<T> array;
    if (tensor.is_none()) return array;
    const nb::object shape = tensor.attr("shape");
    if (nb::len(shape) > 3 || nb::cast<size_t>(tensor.attr("itemsize")) != sizeof(T) ||
        !nb::cast<bool>(tensor.attr("is_cpu")))
      throw nb::type_error("kernel argument must be a CPU tensor of the expected dtype with at most 3 dimensions");
    for (size_t i = 0; i < nb::len(shape); ++i) array.shape[i] = nb::cast<Index>(shape[i]);
    array.data = reinterpret_cast<T*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()));
    array.present = true;
    if (!std::is_const_v<T>) advise_huge_pages(array.data, array.size() * sizeof(T));
    return array;
  }

  Scores read(Scores*) {
    return {read_next<Floats>(),  read_next<Floats>(), read_next<Floats>(),  read_next<Floats>(),  read_next<Floats>(),
            read_next<Indices>(), read_next<Floats>(), read_next<Indices>(), read_next<Indices>(), read_next<Floats>()};
  }
};

template <class... Parameters>
void bind(nb::module_& module, const char* name, void (*kernel)(Parameters...)) {
  module.def(name, [kernel](nb::args arguments) {
    ArgumentReader reader(arguments);
    const std::tuple<std::decay_t<Parameters>...> values{reader.read_next<std::decay_t<Parameters>>()...};
    reader.check_exhausted();
    thread_count = nb::cast<Index>(get_num_threads());
    const nb::gil_scoped_release unlocked;
    std::apply(kernel, values);
  });
}

nb::list get_instruction_sets() {
  nb::list sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw"))
      sets.append("avx512");
    sets.append("avx2");
  }
#endif
  sets.append("baseline");
  return sets;
}

}  // namespace
}  // namespace fastsess

#define DEFINE_MODULE(name, module) NB_MODULE(name, module)  // expands the name first
#define BIND(kernel) fastsess::bind(module, #kernel, fastsess::kernel)

DEFINE_MODULE(FASTSESS_MODULE, module) {
  module.def("get_instruction_sets", fastsess::get_instruction_sets);
  module.def("set_thread_pool", [](uintptr_t parallel_for, nb::callable get_num_threads) {
    fastsess::torch_parallel_for = reinterpret_cast<fastsess::ParallelFor>(parallel_for);
    fastsess::get_num_threads = get_num_threads.release();
  });
  BIND(normalize_forward), BIND(normalize_backward);
  BIND(alignment_forward), BIND(alignment_backward);
  BIND(linear_forward), BIND(linear_backward);
  BIND(cross_entropy_forward), BIND(topk_forward), BIND(rank_forward);
  BIND(sparse_gather), BIND(sparse_scatter);
  BIND(diffusion_summarise), BIND(diffusion_summarise_backward);
  BIND(diffusion_attend), BIND(diffusion_attend_backward);
  BIND(patch_forward), BIND(patch_backward);
  BIND(session_attention_forward), BIND(session_attention_backward);
  BIND(gru_forward), BIND(gru_backward);
  BIND(lstm_forward), BIND(lstm_backward);
  BIND(lookup_rows), BIND(update_rows);
  BIND(gather_dropout_forward), BIND(gather_dropout_backward);
  BIND(position_pool_forward), BIND(position_pool_backward);
  BIND(feature_head_forward), BIND(feature_head_backward);
  BIND(write_repeat_rows);
  BIND(sampled_cross_entropy_forward);
}
