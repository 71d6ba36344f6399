// What g++ needs to run CUDA text. A block's threads take turns on one real thread: each runs
// until its next barrier, from the last thread to the first.
#include <math.h>
#include <ucontext.h>

#include <bit>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define __uint_as_float std::bit_cast<float>
#define __float2ll_rz(x) (long long)(x)
#define __double2ll_rz(x) (long long)(x)

static struct { unsigned x, y; } blockIdx, threadIdx;
static ucontext_t scheduler, *running;
static void (*kernel)(size_t, size_t, size_t, size_t, size_t, size_t, int);
static size_t* arguments;
static unsigned unfinished;

static void __syncthreads() { swapcontext(running, &scheduler); }

static void run_thread() {
  kernel(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5], arguments[6]);
  unfinished--;
}

extern "C" void run_grid(void* function, unsigned columns, unsigned rows, unsigned threads, size_t* values) {
  const size_t stack = 1 << 16;
  std::vector<ucontext_t> contexts(threads);
  std::vector<char> stacks(threads * stack);
  kernel = (decltype(kernel))function, arguments = values;
  for (blockIdx.x = 0; blockIdx.x < columns; blockIdx.x++)
    for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++) {
      for (unsigned i = 0; i < threads; i++) {
        getcontext(&contexts[i]);
        contexts[i].uc_stack = {&stacks[i * stack], 0, stack};
        contexts[i].uc_link = &scheduler;
        makecontext(&contexts[i], run_thread, 0);
      }
      for (unfinished = threads; unfinished;)
        for (threadIdx.x = threads; threadIdx.x--;) swapcontext(&scheduler, running = &contexts[threadIdx.x]);
    }
}
