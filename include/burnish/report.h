// Profiles and diffs as files.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "burnish/diff.h"
#include "burnish/export.h"
#include "burnish/profile.h"

namespace burnish {

BURNISH_API std::string to_json(const RunProfile& profile);
BURNISH_API std::string to_json(const ProfileDiff& diff);

/// A row for each layer. Text that a spreadsheet would take for a formula starts with a quote.
BURNISH_API std::string to_csv(const RunProfile& profile);
BURNISH_API std::string to_csv(const ProfileDiff& diff);

/// A page that needs no other file and no network.
BURNISH_API std::string to_html(const RunProfile& profile);
BURNISH_API std::string to_html(const ProfileDiff& diff);

/// A typical run in the Trace Event format, which Perfetto opens.
BURNISH_API std::string to_trace(const RunProfile& profile);

/// What `to_json` wrote of a diff. Nothing if the file holds anything else.
BURNISH_API std::optional<ProfileDiff> load_diff(const std::filesystem::path& path);

/// Replaces the file atomically.
BURNISH_API void save_text(const std::filesystem::path& path, std::string_view text);

}  // namespace burnish
