// Copies that take memory only where they are read.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace burnish {

/// A read-only copy in a file that has no name, in TMPDIR or else /var/tmp. The system reads its
/// pages as they are needed, and may drop them again. It is null if that folder is not on a local
/// disk with ample room. `after_piece` is called for every few megabytes that have been copied.
std::shared_ptr<void> paged_copy(std::string_view bytes, const std::function<void()>& after_piece);

}  // namespace burnish
