// Stands in for a GPU, so that the kernels' own source runs on the host.
//
// Blocks run one after the other. A block's threads are coroutines that hand over at barriers and
// ahead of atomics, in an order that changes with every launch. It cannot show races between plain
// reads and writes that no order of whole stretches shows, nor anything about speed.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define TEXT(x) #x
#define LINE(x) TEXT(x)
#define CHECK(condition) \
    if (!(condition)) host::fail(__FILE__ ":" LINE(__LINE__) ": " #condition)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace host {
enum State { READY, AT_BARRIER, DONE };
constexpr int MOST = 256, STACK_BYTES = 64 << 10;
static jmp_buf scheduler, threads[MOST];
static State states[MOST];
static bool exists[MOST];
static void (*kernel)(const void*);
static const void* arguments;
static const char* fault;

static void pause(State state) {
    states[threadIdx.x] = state;
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

[[noreturn]] static void fail(const char* message) {
    fault = message;
    _longjmp(scheduler, 1);
}

static void serve() {
    for (;;) {
        kernel(arguments);
        pause(DONE);
    }
}

// A context switch of ucontext's costs a system call, so it serves only to enter a new stack.
static void resume(unsigned thread) {
    static char stacks[MOST][STACK_BYTES];
    static ucontext_t context;
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (exists[threadIdx.x]) _longjmp(threads[threadIdx.x], 1);
    exists[threadIdx.x] = true;
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, STACK_BYTES};
    makecontext(&context, serve, 0);
    setcontext(&context);
}

static void run_block(unsigned count, unsigned order) {
    for (unsigned i = 0; i < count; i++) states[i] = READY;
    for (;;) {
        unsigned counts[3] = {};
        for (unsigned i = 0; i < count; i++) {
            unsigned thread = (i * (order | 1) + (order >> 8)) % count;
            if (states[thread] == READY) resume(thread);
            if (fault) return;
            counts[states[thread]]++;
        }
        if (counts[READY]) continue;
        if (counts[AT_BARRIER] && counts[DONE]) fault = "only some threads reached a barrier";
        if (counts[DONE]) return;
        for (unsigned i = 0; i < count; i++) states[i] = READY;
    }
}

template <class To, class From> static To bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
}  // namespace host

// Returns null, or what went wrong. `count` is a power of two.
extern "C" const char* host_launch(void (*kernel)(const void*), const void* arguments,
                                   unsigned blocks, unsigned count, unsigned order) {
    host::kernel = kernel, host::arguments = arguments, host::fault = 0, gridDim.x = blocks;
    for (unsigned i = 0; i < blocks && !host::fault; i++) {
        blockIdx.x = (i + (order >> 16)) % blocks;
        host::run_block(count, order);
    }
    if (host::fault) memset(host::exists, 0, sizeof host::exists);
    return host::fault;
}

static void __syncthreads() { host::pause(host::AT_BARRIER); }

template <class T> static T atomicAdd(T* cell, T part) {
    host::pause(host::READY);
    return (*cell += part) - part;
}
static int atomicMax(int* cell, int value) {
    host::pause(host::READY);
    int old = *cell;
    if (value > old) *cell = value;
    return old;
}
static int atomicCAS(int* cell, int expected, int value) {
    host::pause(host::READY);
    int old = *cell;
    if (old == expected) *cell = value;
    return old;
}

static int __float_as_int(float x) { return host::bits<int>(x); }
static float __int_as_float(int x) { return host::bits<float>(x); }
static double __longlong_as_double(long long x) { return host::bits<double>(x); }
static long long __double2ll_rn(double x) { return llrint(x); }
