/* A CUDA driver that runs nothing and hands each launch to a Python callback. */
#include <stdint.h>

typedef void (*Callback)(const void *config, uint64_t function, void **parameters);
Callback on_launch;
int modules_loaded;

int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuModuleLoadData(uint64_t *module, const void *image) { *module = ++modules_loaded; return 0; }
int cuModuleGetFunction(uint64_t *function, uint64_t module) { *function = module; return 0; }
int cuFuncGetAttribute(int *value, int attribute) { *value = attribute == 0 ? 1024 : 0; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 232448; return 0; }
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { *value = pointer; return 0; }

int cuLaunchKernelEx(const void *config, uint64_t function, void **parameters) {
    if (on_launch) on_launch(config, function, parameters);
    return 0;
}
