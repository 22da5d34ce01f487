// The simulator's way into a program. Comes after it, and so knows its lk_arguments.

static void simulator_call(void *kernel, const void *arguments) {
  ((void (*)(lk_arguments))kernel)(*(const lk_arguments *)arguments);
}

// The linker's bounds of the variables without initializers, which are the __shared__ ones.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

// Fills them with NaNs; in assembly, since ASan's margins lie between them.
static void simulator_spoil_shared_memory() {
  char *start = __bss_start;
  size_t bytes = (size_t)_end - (size_t)__bss_start;
  asm volatile("rep stosb" : "+D"(start), "+c"(bytes) : "a"(0xff) : "memory");
}

extern "C" __global__ const sim_module simulator_module = {
    &simulator_hooks, sizeof(lk_arguments), sizeof(lk_arguments::operands) / sizeof(void *),
    simulator_call, simulator_spoil_shared_memory};
