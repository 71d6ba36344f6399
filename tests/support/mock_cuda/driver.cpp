// Stands in for libcuda.so.1, so that the real cuda-bindings can be run without a card.
// It holds callers to the rules of the driver API's documentation, and it is as lazy as those
// allow: queued work runs only when something waits for it, and new memory is full of NaN.
// A "module" is the path of a library that g++ has made from the CUDA text, with kernel_shim.h.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <vector>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
       NOT_FOUND = 500, ILLEGAL_ADDRESS = 700 };
enum { MOST_THREADS = 8, ARGUMENTS = 7 };

struct Stream {
  std::vector<std::function<void()>> work;
  size_t done = 0;
  void run_until(size_t end) { while (done < end) work[done++](); }
};
struct Event { Stream* stream = nullptr; size_t end = 0; };
struct Function { void* kernel; void (*run)(void*, unsigned, unsigned, unsigned, size_t*); };

static thread_local int contexts;
static std::map<char*, size_t> device_memory, pinned_memory;
static std::vector<Stream*> streams;

static bool holds(std::map<char*, size_t>& memory, const void* start, size_t size) {
  auto next = memory.upper_bound((char*)start);
  return next != memory.begin() && (--next, (char*)start + size <= next->first + next->second);
}

#define IN_CONTEXT if (!contexts) return INVALID_CONTEXT; if (is_lost) return ILLEGAL_ADDRESS

extern "C" {
// The tests read and set these.
long launches, waits, pageable_copies, allocations, free_bytes = 1L << 30, is_lost;

int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int* version) { *version = 13000; return OK; }
int cuDeviceGetCount(int* count) { *count = 2; return OK; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return ordinal < 2 ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "Card%d", device); return OK; }
int cuDeviceGetUuid(char* uuid, int device) { memset(uuid, device, 16); return OK; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  std::map<int, int> known = {{1, MOST_THREADS}, {8, 4096}, {16, 2}, {75, 9}, {76, 0}};
  *value = known[attribute];
  return attribute == 76 || *value ? OK : INVALID_VALUE;
}
int cuDevicePrimaryCtxRetain(void** context, int) { *context = &streams; return OK; }
int cuCtxPushCurrent(void* context) { return context == &streams ? (contexts++, OK) : INVALID_CONTEXT; }
int cuCtxPopCurrent(void**) { return contexts ? (contexts--, OK) : INVALID_CONTEXT; }
int cuCtxSynchronize() { IN_CONTEXT; for (auto s : streams) s->run_until(s->work.size()); return OK; }

static int allocate(std::map<char*, size_t>& memory, char** address, size_t size) {
  IN_CONTEXT;
  if (!size) return INVALID_VALUE;
  if ((long)size > free_bytes) return OUT_OF_MEMORY;
  memory[*address = (char*)memset(malloc(size), 0xFF, size)] = size;
  free_bytes -= size, allocations++;
  return OK;
}
static int release(std::map<char*, size_t>& memory, char* address) {
  IN_CONTEXT;
  if (!memory.count(address)) return INVALID_VALUE;
  free_bytes += memory[address], allocations--;
  memory.erase(address), free(address);
  return OK;
}
int cuMemAlloc(char** address, size_t size) { return allocate(device_memory, address, size); }
int cuMemHostAlloc(char** address, size_t size, unsigned) { return allocate(pinned_memory, address, size); }
int cuMemFree(char* address) { return release(device_memory, address); }
int cuMemFreeHost(char* address) { return release(pinned_memory, address); }

int cuStreamCreate(Stream** stream, unsigned) { IN_CONTEXT; streams.push_back(*stream = new Stream); allocations++; return OK; }
int cuStreamDestroy(Stream*) { IN_CONTEXT; allocations--; return OK; }
int cuStreamSynchronize(Stream* stream) { IN_CONTEXT; waits++; stream->run_until(stream->work.size()); return OK; }
int cuEventCreate(Event** event, unsigned) { IN_CONTEXT; *event = new Event; allocations++; return OK; }
int cuEventDestroy(Event* event) { IN_CONTEXT; delete event; allocations--; return OK; }
int cuEventRecord(Event* event, Stream* stream) { IN_CONTEXT; *event = {stream, stream->work.size()}; return OK; }
int cuEventSynchronize(Event* event) { IN_CONTEXT; waits++; if (event->stream) event->stream->run_until(event->end); return OK; }
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  IN_CONTEXT;
  stream->work.push_back([then = *event] { if (then.stream) then.stream->run_until(then.end); });
  return OK;
}

static int copy(void* to, const void* from, size_t size, Stream* stream, const void* device, const void* host) {
  IN_CONTEXT;
  if (!holds(device_memory, device, size)) return INVALID_VALUE;
  pageable_copies += !holds(pinned_memory, host, size);
  stream->work.push_back([=] { memcpy(to, from, size); });
  return OK;
}
int cuMemcpyHtoDAsync(void* to, const void* from, size_t size, Stream* stream) { return copy(to, from, size, stream, to, from); }
int cuMemcpyDtoHAsync(void* to, const void* from, size_t size, Stream* stream) { return copy(to, from, size, stream, from, to); }
int cuMemsetD8Async(void* to, unsigned char value, size_t size, Stream* stream) {
  IN_CONTEXT;
  if (!holds(device_memory, to, size)) return INVALID_VALUE;
  stream->work.push_back([=] { memset(to, value, size); });
  return OK;
}

int cuModuleLoadData(void** module, const char* path) { IN_CONTEXT; allocations++; return (*module = dlopen(path, RTLD_NOW)) ? OK : INVALID_VALUE; }
int cuModuleUnload(void* module) { IN_CONTEXT; allocations--; dlclose(module); return OK; }
int cuModuleGetFunction(Function** function, void* module, const char* name) {
  IN_CONTEXT;
  *function = new Function{dlsym(module, name), (decltype(Function::run))dlsym(module, "run_grid")};
  return (*function)->kernel ? OK : NOT_FOUND;
}
int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned rows,
                   unsigned layers, unsigned shared_bytes, Stream* stream, void** arguments, void** extra) {
  IN_CONTEXT;
  if (!x || !y || y > 65535 || z * rows * layers != 1 || threads > MOST_THREADS || shared_bytes || extra) return INVALID_VALUE;
  auto values = std::make_shared<std::vector<size_t>>();  // a launch copies them at once
  for (int i = 0; i < ARGUMENTS - 1; i++) {
    if (!holds(device_memory, *(char**)arguments[i], 1)) return INVALID_VALUE;
    values->push_back(*(size_t*)arguments[i]);
  }
  values->push_back(*(int*)arguments[ARGUMENTS - 1]);
  stream->work.push_back([=] { function->run(function->kernel, x, y, threads, values->data()); });
  launches++;
  return OK;
}

// The bindings find every other function through this one.
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long, int*) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  return OK;
}
}
