// Launches the steps of propagate.h on a GPU.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "propagate.h"

namespace fastsess::cuda {
namespace {

constexpr int kBlock = 256;
constexpr int kBlocksPerProcessor = 3;  // without this bound, ptxas spills a register to fit a fourth

template <class Step>
__global__ void __launch_bounds__(kBlock, kBlocksPerProcessor) run_step(const Gather g, const int64_t threads) {
  const int64_t thread = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  if (thread < threads) Step::run(g, thread);
}

struct StreamLauncher {
  const Gather& g;
  cudaStream_t stream;

  template <class Step>
  void operator()(Step, int64_t threads) const {
    const auto blocks = static_cast<unsigned>((threads + kBlock - 1) / kBlock);
    if (blocks) run_step<Step><<<blocks, kBlock, 0, stream>>>(g, threads);
  }
};

const char* get_last_error() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace

const char* launch_sparse_gather(const Gather& g, Element element, int device, void* stream) {
  // This module links its own CUDA runtime, so it must select torch's current device explicitly.
  if (cudaSetDevice(device) == cudaSuccess) {
    const StreamLauncher launch{g, static_cast<cudaStream_t>(stream)};
    switch (element) {
      case Element::float32: sparse_gather<float>(g, launch); break;
      case Element::bfloat16: sparse_gather<__nv_bfloat16>(g, launch); break;
      case Element::float16: sparse_gather<__half>(g, launch); break;
    }
  }
  return get_last_error();
}

const char* get_unsupported_reason(int device) {
  cudaFuncAttributes attributes;
  if (cudaSetDevice(device) == cudaSuccess) cudaFuncGetAttributes(&attributes, run_step<MarkSelectedRows>);
  return get_last_error();
}

}  // namespace fastsess::cuda
