cmake_minimum_required(VERSION 3.18...3.31)
project(kvbaton LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(csrc libs/kvbaton_engine/backends/native/csrc)
# Exactness needs each operation rounded as it is written, whatever CXXFLAGS say.
set(exact -O3 -fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wextra)

nanobind_add_module(_native NOMINSIZE
  ${csrc}/module.cpp ${csrc}/platform.cpp ${csrc}/pool.cpp ${csrc}/program.cpp ${csrc}/sampler.cpp
  ${csrc}/ops/attention.cpp ${csrc}/ops/delta.cpp ${csrc}/ops/linear.cpp ${csrc}/ops/moe.cpp ${csrc}/ops/rows.cpp)
target_compile_options(_native PRIVATE ${exact})
target_link_libraries(_native PRIVATE Threads::Threads)

# The kernels are compiled once for each instruction set, and one is picked at run time.
function(add_kernels isa)
  add_library(${isa} OBJECT ${csrc}/kernels/table.cpp)
  target_compile_definitions(${isa} PRIVATE KVBATON_KERNELS=${isa}_kernels)
  target_compile_options(${isa} PRIVATE ${exact} ${ARGN})
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx_vnni -mavx2 -mfma -mavxvnni)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  add_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
else()
  add_kernels(neon_dot -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION kvbaton_engine)
