#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "commands.hpp"

namespace moeq::cli {

/// The raw bytes of each stage of a check, for one build to write and another to compare.
class Dumps {
  public:
    /// Either folder may be empty.
    Dumps(std::filesystem::path to_write, std::filesystem::path to_compare);

    bool wanted() const { return !to_write_.empty() || !to_compare_.empty(); }
    /// A stage that comes again is appended.
    void add(const std::string& stage, std::span<const std::byte> bytes);
    /// Ends a check, whose files are CHECK.STAGE.bin. Returns what differs, in the order of the stages.
    Json finish(const std::string& check);

  private:
    using Stages = std::vector<std::pair<std::string, std::vector<std::byte>>>;

    Stages::iterator find(const std::string& stage) {
        return std::ranges::find(stages_, stage, &Stages::value_type::first);
    }

    std::filesystem::path to_write_;
    std::filesystem::path to_compare_;
    Stages stages_;
};

}  // namespace moeq::cli
