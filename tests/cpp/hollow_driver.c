/* A libcuda.so.1 that knows its version, from HOLLOW_DRIVER_VERSION, and nothing else. */
#include <stdlib.h>

__attribute__((visibility("default"))) int cuDriverGetVersion(int* version) {
  *version = atoi(getenv("HOLLOW_DRIVER_VERSION"));
  return 0;
}
