cmake_minimum_required(VERSION 3.20)
project(fastsess LANGUAGES NONE)

# With no compiler the package still installs, and runs on its PyTorch fallbacks. A compile error is never hidden.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler found: fastsess will run on plain PyTorch")
  return()
endif()
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(WARNING "The kernels need GCC or Clang on Linux or macOS: fastsess will run on plain PyTorch")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# One module per instruction set, all from the same source. Separate libraries keep the linker from
# giving one set's copy of an inline function to another.
function(add_cpu_module level)
  nanobind_add_module(_cpu_${level} NOMINSIZE cpu/bindings.cpp)
  target_compile_definitions(_cpu_${level} PRIVATE FASTSESS_MODULE=_cpu_${level})
  target_compile_options(_cpu_${level} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN})
  install(TARGETS _cpu_${level} LIBRARY DESTINATION fastsess)
endfunction()

add_cpu_module(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_module(avx2 -mavx2 -mfma)
  add_cpu_module(avx512 -mavx2 -mfma -mavx512f -mavx512dq -mavx512vl -mavx512bw)
endif()

include(cuda/CMakeLists.txt OPTIONAL)
