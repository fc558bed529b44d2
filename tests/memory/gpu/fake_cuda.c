/* A stand-in for libcuda that hands every call to Python. It is compiled against NVIDIA's own cuda.h, which checks each
 * signature and gives each function the versioned name that the real library exports. */
#include <cuda.h>
#include <stdint.h>

int (*handler)(const char *name, int count, const uint64_t *arguments);

#define U (uint64_t)
#define CALL(name, ...) { const uint64_t all[] = {__VA_ARGS__}; return handler(name, sizeof all / 8, all); }

_Static_assert(CU_STREAM_CAPTURE_MODE_RELAXED == 2 && CU_STREAM_NON_BLOCKING == 1, "");
_Static_assert((CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING) == 3, "");
_Static_assert(CU_MEMHOSTALLOC_PORTABLE == 1 && CU_MEMHOSTREGISTER_PORTABLE == 1, "");

CUresult cuDeviceGet(CUdevice *device, int number) { *device = number + 10; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *made, CUdevice device) CALL("context", U made, device)
CUresult cuCtxSetCurrent(CUcontext context) CALL("set_context", U context)
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) CALL("capture_mode", *mode)
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) CALL("copy_in", to, U from, bytes, U stream)
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) CALL("copy_out", U to, from, bytes, U stream)
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y, unsigned threads_z,
                        unsigned shared, CUstream stream, void **arguments, void **extra)
    CALL("launch", U function, x, y, z * threads_y * threads_z, threads, shared, U stream, U arguments, U extra)
CUresult cuEventRecord(CUevent event, CUstream stream) CALL("record", U event, U stream)
CUresult cuEventSynchronize(CUevent event) CALL("wait", U event)
CUresult cuStreamSynchronize(CUstream stream) CALL("drain", U stream)
CUresult cuStreamCreateWithPriority(CUstream *made, unsigned flags, int priority) CALL("new_stream", U made, flags, -priority)
CUresult cuStreamDestroy(CUstream stream) CALL("free", U stream)
CUresult cuEventCreate(CUevent *made, unsigned flags) CALL("new_event", U made, flags)
CUresult cuEventDestroy(CUevent event) CALL("free", U event)
CUresult cuMemAlloc(CUdeviceptr *made, size_t bytes) CALL("new_memory", U made, bytes)
CUresult cuMemFree(CUdeviceptr memory) CALL("free", memory)
CUresult cuMemHostAlloc(void **made, size_t bytes, unsigned flags) CALL("new_pinned", U made, bytes, flags)
CUresult cuMemFreeHost(void *memory) CALL("free", U memory)
CUresult cuModuleLoadData(CUmodule *made, const void *image) CALL("new_module", U made, U image)
CUresult cuModuleGetFunction(CUfunction *made, CUmodule module, const char *name) CALL("function", U made, U module, U name)
CUresult cuMemHostRegister(void *start, size_t bytes, unsigned flags) CALL("register", U start, bytes, flags)
CUresult cuMemHostUnregister(void *start) CALL("unregister", U start)
