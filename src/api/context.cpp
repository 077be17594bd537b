#include "api/access.h"
#include "burnish/engine.h"
#include "runtime/session.h"

namespace burnish {

Context ApiAccess::context(std::unique_ptr<runtime::Session> session) {
  return Context(std::move(session));
}

Context::Context(std::unique_ptr<runtime::Session> session) : session_(std::move(session)) {}
Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

void Context::bind(const std::string& name, const TensorView& tensor) {
  session_->bind(name, tensor);
}

void Context::unbind(const std::string& name) { session_->unbind(name); }

void Context::set_output_allocator(OutputAllocator allocator) {
  session_->set_output_allocator(std::move(allocator));
}

Shape Context::output_shape(const std::string& name) { return session_->output_shape(name); }
void Context::enqueue(void* stream) { session_->enqueue(stream); }
void Context::synchronize() { session_->synchronize(); }
TensorView Context::output(const std::string& name) const { return session_->output(name); }
std::size_t Context::activation_bytes() const { return session_->activation_bytes(); }
std::size_t Context::activation_bytes_needed() { return session_->arena_bytes_needed(); }

void Context::set_activation_memory(void* data, std::size_t bytes) {
  session_->lend_arena({static_cast<std::byte*>(data), data == nullptr ? 0 : bytes});
}

}  // namespace burnish
