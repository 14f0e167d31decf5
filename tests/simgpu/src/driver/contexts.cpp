// Primary and created contexts, and each thread's stack of them.
#include "driver.h"

namespace {

auto &contexts = *new std::vector<CUcontext>;
std::atomic<CUcontext> primary_contexts[SIM_DEVICE_COUNT];
thread_local CUcontext context_stack[64];
thread_local size_t context_depth;

CUcontext new_context(CUdevice device) {
  auto context = new CUctx_st{device};
  context->default_stream = new_stream(context, 0);
  Lock lock(mutex);
  contexts.push_back(context);
  return context;
}

bool primary_is_active(CUdevice device) {
  CUcontext context = primary_contexts[device];
  return context && context->references > 0;
}

} // namespace

CUcontext current_context() { return context_depth ? context_stack[context_depth - 1] : nullptr; }

long simActiveDevices() {
  long devices = 0;
  Lock lock(mutex);
  for (CUcontext context : contexts)
    if (context->references > 0)
      devices |= 1 << context->device;
  return devices;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  static std::once_flag once[SIM_DEVICE_COUNT];
  ENTER();
  REQUIRE(is_device(device), CUDA_ERROR_INVALID_DEVICE);
  std::call_once(once[device], [=] { primary_contexts[device] = new_context(device); });
  *context = primary_contexts[device];
  (*context)->references++;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  ENTER();
  REQUIRE(is_device(device), CUDA_ERROR_INVALID_DEVICE);
  REQUIRE(primary_is_active(device), CUDA_ERROR_INVALID_CONTEXT);
  primary_contexts[device].load()->references--;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  ENTER();
  REQUIRE(is_device(device), CUDA_ERROR_INVALID_DEVICE);
  *flags = 0;
  *active = primary_is_active(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER();
  REQUIRE(context && context_depth < std::size(context_stack), CUDA_ERROR_INVALID_CONTEXT);
  context_stack[context_depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *, unsigned, CUdevice device) {
  ENTER();
  REQUIRE(is_device(device), CUDA_ERROR_INVALID_DEVICE);
  *context = new_context(device);
  (*context)->references = 1;
  return cuCtxPushCurrent(*context);
}

CUresult cuCtxDestroy(CUcontext context) {
  ENTER();
  REQUIRE(context, CUDA_ERROR_INVALID_VALUE);
  context->references = 0;
  if (context == current_context())
    context_depth--;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  ENTER_WITH_CONTEXT();
  if (context)
    *context = current_context();
  context_depth--;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  ENTER();
  if (context_depth)
    context_depth--;
  if (context)
    context_stack[context_depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  ENTER();
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
  ENTER();
  REQUIRE(context || (context = current_context()), CUDA_ERROR_INVALID_CONTEXT);
  *device = context->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
  ENTER();
  REQUIRE(context || (context = current_context()), CUDA_ERROR_INVALID_CONTEXT);
  TRY(outside_capture(context));
  drain(context);
  return context->fault.exchange(CUDA_SUCCESS);
}

CUresult cuCtxGetDevice(CUdevice *device) { return cuCtxGetDevice_v2(device, nullptr); }
CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  ENTER_WITH_CONTEXT();
  if (least)
    *least = 0;
  if (greatest)
    *greatest = 0;
  return CUDA_SUCCESS;
}
