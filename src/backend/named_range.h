#pragma once

namespace burnish::backend {

/// An NVTX range for a scope. It costs a few nanoseconds unless a profiler is attached.
class NamedRange {
 public:
  explicit NamedRange(const char* name);
  NamedRange(const NamedRange&) = delete;
  NamedRange& operator=(const NamedRange&) = delete;
  ~NamedRange();
};

}  // namespace burnish::backend
