# The CUDA backend, if there is a toolkit. nvcc has one file to compile, and is called directly: CMake 3.25 knows no
# C++20 for CUDA, and would make every project that adds this one enable the language too.

option(TROUPE_CUDA "Build the CUDA backend if nvcc is found" ON)
set(TROUPE_CUDA_PTX "" CACHE INTERNAL "")
if(TROUPE_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(NOT TROUPE_CUDA OR NOT CUDAToolkit_FOUND)
  message(STATUS "Troupe: building without CUDA")
  target_sources(troupe_kernels PRIVATE kernels/cuda/no_cuda.cpp)
  return()
endif()

# Machine code for each of these that the toolkit knows, and PTX for later cards. The first is driver.hpp's
# `oldest_capability`.
execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
set(codes -gencode=arch=compute_90,code=compute_90)
foreach(card IN ITEMS 75 80 90 100 120)
  if(known MATCHES "sm_${card}\n")
    list(APPEND codes -gencode=arch=compute_${card},code=sm_${card})
  endif()
endforeach()

set(folder ${PROJECT_BINARY_DIR}/cuda)
set(TROUPE_CUDA_PTX ${folder}/grid.compute_90.ptx CACHE INTERNAL "")
file(MAKE_DIRECTORY ${folder})
add_custom_command(OUTPUT ${folder}/grid.o
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -c ${PROJECT_SOURCE_DIR}/kernels/cuda/grid.cu -o ${folder}/grid.o
    -std=c++20 -O2 -lineinfo -I${TROUPE_INCLUDE_DIR} --expt-relaxed-constexpr -Xcompiler=-fPIC
    # IEEE arithmetic, one operation at a time, as on the CPU.
    -fmad=false -prec-div=true -prec-sqrt=true -ftz=false
    ${codes} --threads=0 -Xfatbin=-compress-all
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
    $<$<BOOL:${TROUPE_WARNINGS_AS_ERRORS}>:-Werror=all-warnings>
    --keep --keep-dir ${folder} -MD -MF ${folder}/grid.d
  DEPENDS kernels/cuda/grid.cu
  DEPFILE ${folder}/grid.d
  COMMENT "Compiling the CUDA kernels"
  VERBATIM COMMAND_EXPAND_LISTS)

target_sources(troupe_kernels PRIVATE ${folder}/grid.o kernels/cuda/cublas.cpp kernels/cuda/cuda_driver.cpp
  kernels/cuda/nccl_library.cpp)
set_source_files_properties(kernels/cuda/cublas.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_DEFINITIONS
  "TROUPE_CUBLAS_FILE=\"libcublas.so.${CUDAToolkit_VERSION_MAJOR}\";TROUPE_CUDA_LIBRARY_DIR=\"${CUDAToolkit_LIBRARY_DIR}\"")
target_link_libraries(troupe_kernels PRIVATE $<BUILD_INTERFACE:CUDA::cudart_static> ${CMAKE_DL_LIBS})
