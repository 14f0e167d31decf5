// Kernels: a module is a shared object built with kernel/cpu_cuda.h, and kernel/runner.c runs it.
#include "driver.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

// Device code is accepted, but has no functions.
CUresult cuModuleLoadData(CUmodule *module, const void *) {
  ENTER_WITH_CONTEXT();
  *module = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
  ENTER_WITH_CONTEXT();
  *module = static_cast<CUmodule>(dlopen(path, RTLD_NOW | RTLD_LOCAL));
  return *module ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuModuleUnload(CUmodule) { return static_cast<CUresult>(simCall(__func__)); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  ENTER();
  *function = module ? static_cast<CUfunction>(dlsym(module, name)) : nullptr;
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

// Each launch is a new process, so a module has no variables that last.
CUresult cuModuleGetGlobal(CUdeviceptr *, size_t *, CUmodule, const char *) {
  ENTER();
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction) {
  ENTER();
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? SIM_MAX_BLOCK_THREADS : 0;
  return CUDA_SUCCESS;
}

static CUresult run_kernel(const SimKernel *kernel, SimLaunch launch, const std::string &arguments,
                           CUcontext context) {
  std::vector<SimRegion> regions = visible_regions(context);
  launch.region_count = regions.size();
  std::string message(reinterpret_cast<char *>(&launch), sizeof launch);
  message.append(reinterpret_cast<char *>(regions.data()), regions.size() * sizeof(SimRegion));
  message += arguments;

  Dl_info module;
  dladdr(kernel, &module);
  std::string runner = own_path();
  runner.replace(runner.rfind('/') + 1, std::string::npos, "kernel_runner");
  char *argv[] = {runner.data(), const_cast<char *>(module.dli_fname), nullptr};
  char *no_environment[] = {nullptr};

  int launch_fd = memfd_create("simgpu-launch", MFD_CLOEXEC);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, launch_fd, SIM_LAUNCH_FD);
  posix_spawn_file_actions_adddup2(&files, memory_fd, SIM_MEMORY_FD);
  pid_t child;
  bool started = pwrite(launch_fd, message.data(), message.size(), 0) == ssize_t(message.size()) &&
                 posix_spawn(&child, argv[0], &files, nullptr, argv, no_environment) == 0;
  posix_spawn_file_actions_destroy(&files);
  close(launch_fd);

  int status;
  REQUIRE(started && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child,
          CUDA_ERROR_LAUNCH_FAILED);
  switch (WIFSIGNALED(status) ? WTERMSIG(status) : 0) {
  case SIGSEGV:
  case SIGBUS:
    return CUDA_ERROR_ILLEGAL_ADDRESS;
  case SIGILL:
  case SIGTRAP:
    return CUDA_ERROR_MISALIGNED_ADDRESS; // the trap of -fsanitize=alignment
  default:
    return status ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
  }
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **) {
  ENTER_WITH_CONTEXT();
  TRY(resolve(stream));
  size_t threads = size_t{block_x} * block_y * block_z;
  REQUIRE(grid_x && grid_y && grid_z && grid_y <= 65535 && grid_z <= 65535,
          CUDA_ERROR_INVALID_VALUE);
  REQUIRE(threads && threads <= SIM_MAX_BLOCK_THREADS, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(shared_bytes <= SIM_MAX_DYNAMIC_SHARED, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(context_of(stream) == current_context(), CUDA_ERROR_INVALID_HANDLE);

  auto kernel = reinterpret_cast<const SimKernel *>(function);
  SimLaunch launch{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}};
  std::string arguments;
  for (size_t i = 0; i < kernel->argument_count; i++)
    arguments.append(static_cast<char *>(parameters[i]), kernel->argument_sizes[i]);
  return enqueue(stream, [=, context = context_of(stream)] {
    if (CUresult error = run_kernel(kernel, launch, arguments, context))
      context->fault = error;
  });
}
