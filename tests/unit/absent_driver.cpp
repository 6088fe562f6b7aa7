// Stands in for NVIDIA's driver library in test_ragged. cuDNN hands each kernel that it has compiled to the
// driver, and this one accepts them all. CMake adds the driver's other functions, which only fail.
namespace {

constexpr int kSuccess = 0;
int placeholder;

}  // namespace

extern "C" {

int cuGetErrorString(int /*error*/, const char** text) {
  *text = "there is no driver";
  return kSuccess;
}

int cuLibraryLoadData(void** library, const void* /*code*/) {
  *library = &placeholder;
  return kSuccess;
}

int cuLibraryGetKernel(void** kernel, void* /*library*/, const char* /*name*/) {
  *kernel = &placeholder;
  return kSuccess;
}

int cuLibraryUnload(void* /*library*/) {
  return kSuccess;
}
}
