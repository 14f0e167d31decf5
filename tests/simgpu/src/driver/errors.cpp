// Names and descriptions of error codes. The build takes the list from cuda.h.
#include "driver.h"

#include <map>

CUresult cuGetErrorName(CUresult error, const char **name) {
  switch (error) {
#define ERROR(code)                                                                                \
  case code:                                                                                       \
    *name = #code;                                                                                 \
    return CUDA_SUCCESS;
#include "driver_errors.inc"
#undef ERROR
  default:
    *name = nullptr;
    return CUDA_ERROR_INVALID_VALUE;
  }
}

// The description is the name in plain words, such as "out of memory".
CUresult cuGetErrorString(CUresult error, const char **text) {
  static auto &descriptions = *new std::map<CUresult, std::string>;
  TRY(cuGetErrorName(error, text));
  std::string words = error ? *text + strlen("CUDA_ERROR_") : "no error";
  for (char &letter : words)
    letter = letter == '_' ? ' ' : tolower(letter);
  Lock lock(mutex);
  *text = descriptions.emplace(error, words).first->second.c_str();
  return CUDA_SUCCESS;
}
