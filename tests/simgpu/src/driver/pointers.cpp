// Questions about an address.
#include "driver.h"

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
  ENTER_WITH_CONTEXT();
  Allocation allocation = find_allocation(address);
  REQUIRE(allocation.size, CUDA_ERROR_NOT_FOUND);
  if (base)
    *base = allocation.address;
  if (size)
    *size = allocation.size;
  return CUDA_SUCCESS;
}

static CUresult pointer_attribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
  Allocation found = find_allocation(address);
  auto answer = [out](auto value) {
    memcpy(out, &value, sizeof value);
    return CUDA_SUCCESS;
  };
  switch (attribute) {
  case CU_POINTER_ATTRIBUTE_CONTEXT:
    return answer(found.context);
  case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
    return answer(unsigned{found.kind}); // same values as CUmemorytype
  case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    return answer(found.size ? address : 0);
  case CU_POINTER_ATTRIBUTE_HOST_POINTER:
    return answer(found.kind == SIM_DEVICE ? 0 : address);
  case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
    return answer(found.context ? found.context->device : CU_DEVICE_INVALID);
  case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    return answer(false);
  case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    return answer(found.address);
  case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
    return answer(found.size);
  default:
    return CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER();
  REQUIRE(find_allocation(address).size, CUDA_ERROR_INVALID_VALUE);
  return pointer_attribute(out, attribute, address);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out,
                                CUdeviceptr address) {
  ENTER();
  for (unsigned i = 0; i < count; i++)
    TRY(pointer_attribute(out[i], attributes[i], address));
  return CUDA_SUCCESS;
}
