#pragma once

/// Marks arithmetic that the CPU and the GPU share.
#ifdef __CUDACC__
#define TROUPE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TROUPE_HOST_DEVICE inline
#endif

/// Before a loop whose arrays have to stay in a GPU's registers, and one that would only waste them unrolled.
#ifdef __CUDA_ARCH__
#define TROUPE_UNROLL _Pragma("unroll")
#define TROUPE_NO_UNROLL _Pragma("unroll 1")
#else
#define TROUPE_UNROLL
#define TROUPE_NO_UNROLL
#endif
