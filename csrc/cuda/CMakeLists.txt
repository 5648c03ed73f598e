# fastsess._cuda, when there is an nvcc that works with the host compiler. Without it, Triton serves propagate on GPUs.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # machine code for both, and PTX for later GPUs
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_STANDARD 17)

# The probe runs before enable_language, where an nvcc that is too old or mismatched would end the install.
find_program(FASTSESS_NVCC NAMES $ENV{CUDACXX} nvcc)
if(NOT FASTSESS_NVCC)
  message(STATUS "No nvcc found: the CUDA kernel is not built")
  return()
endif()
file(WRITE ${CMAKE_BINARY_DIR}/probe.cu "#include <cuda_bf16.h>\nint main() { return cudaGetLastError(); }\n")
execute_process(
  COMMAND ${FASTSESS_NVCC} -ccbin ${CMAKE_CXX_COMPILER} -std=c++17 -arch=sm_90 probe.cu -o probe
  WORKING_DIRECTORY ${CMAKE_BINARY_DIR}
  RESULT_VARIABLE probe_status OUTPUT_QUIET ERROR_VARIABLE probe_errors)
if(NOT probe_status EQUAL 0)
  message(WARNING "${FASTSESS_NVCC} cannot build for sm_90 here, so the CUDA kernel is not built:\n${probe_errors}")
  return()
endif()
set(CMAKE_CUDA_COMPILER ${FASTSESS_NVCC})
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
enable_language(CUDA)

nanobind_add_module(_cuda ${CMAKE_CURRENT_LIST_DIR}/bindings.cpp ${CMAKE_CURRENT_LIST_DIR}/propagate.cu)
install(TARGETS _cuda LIBRARY DESTINATION fastsess)
