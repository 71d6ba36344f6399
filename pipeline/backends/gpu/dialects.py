"""The preludes that make the generated C into CUDA C++ or OpenCL C. All the rest is the same text.

Both compilers are told not to fuse products with sums, since `rounded_mul` forbids that. The
generated code calls `fma` where it wants one.
"""

CUDA = """\
typedef unsigned char u8;
typedef long long i64;
typedef unsigned long long u64;
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define FUNCTION static __device__
#define GLOBAL
#define SHARED
#define IN_SHARED_MEMORY __shared__
#define SLOT_BLOCK blockIdx.x
#define GRID_BLOCK blockIdx.y
#define THREAD threadIdx.x
#define BARRIER __syncthreads()
#define FLOAT_FROM_BITS(bits) __uint_as_float(bits)
#define FLOAT_TO_I64(x) __float2ll_rz(x)
#define DOUBLE_TO_I64(x) __double2ll_rz(x)
"""

# Its functions are not static, since PoCL crashes on a static one that is given shared memory.
OPENCL = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef uchar u8;
typedef long i64;
typedef ulong u64;
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define FUNCTION INLINING
#define GLOBAL __global
#define SHARED __local
#define IN_SHARED_MEMORY __local
#define SLOT_BLOCK get_group_id(0)
#define GRID_BLOCK get_group_id(1)
#define THREAD get_local_id(0)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define FLOAT_FROM_BITS(bits) as_float(bits)
#define FLOAT_TO_I64(x) convert_long_sat(x)
#define DOUBLE_TO_I64(x) convert_long_sat(x)
"""
