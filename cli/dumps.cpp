#include "dumps.hpp"

#include <algorithm>
#include <utility>

#include "checkpoint/mapped_file.hpp"
#include "whole_file.hpp"

namespace moeq::cli {
namespace {

namespace fs = std::filesystem;

/// Empty if they are the same.
std::string difference(const fs::path& path, std::span<const std::byte> ours) {
    if (!fs::exists(path)) return "is not in the dump";
    const size_t size = fs::file_size(path);
    if (size != ours.size()) return concat("has ", ours.size(), " bytes, and the dump ", size);
    if (size == 0) return "";
    const MappedFile file(path);
    const std::span theirs = file.bytes();
    const size_t first = std::ranges::mismatch(ours, theirs).in1 - ours.begin();
    size_t count = 0;
    for (size_t i = first; i < ours.size(); ++i) count += ours[i] != theirs[i] ? 1 : 0;
    return count == 0 ? "" : concat("differs in ", count, " of ", ours.size(), " bytes, from byte ", first, " on");
}

}  // namespace

Dumps::Dumps(fs::path to_write, fs::path to_compare)
    : to_write_(std::move(to_write)), to_compare_(std::move(to_compare)) {
    std::error_code error;
    if (!to_compare_.empty() && !fs::is_directory(to_compare_, error)) {
        fail(Status::io, "--compare needs a folder that --dump wrote, and ", quote(to_compare_.native()), " is none");
    }
    if (!to_write_.empty() && (fs::create_directories(to_write_, error), error)) {
        fail(Status::io, "cannot make the folder ", quote(to_write_.native()), ": ", error.message());
    }
}

void Dumps::add(const std::string& stage, std::span<const std::byte> bytes) {
    if (!wanted()) return;
    auto found = find(stage);
    if (found == stages_.end()) found = stages_.insert(found, {stage, {}});
    found->second.insert(found->second.end(), bytes.begin(), bytes.end());
}

Json Dumps::finish(const std::string& check) {
    Json differences = Json::object();
    for (const auto& entry : to_compare_.empty() ? fs::directory_iterator() : fs::directory_iterator(to_compare_)) {
        const std::string stem = entry.path().stem();
        if (!stem.starts_with(check + ".") || entry.path().extension() != ".bin") continue;
        const std::string stage = stem.substr(check.size() + 1);
        if (find(stage) == stages_.end()) differences[printable(stage)] = "is only in the dump";
    }
    for (const auto& [stage, bytes] : std::exchange(stages_, {})) {
        const std::string name = concat(check, ".", stage, ".bin");
        const std::string found = to_compare_.empty() ? "" : difference(to_compare_ / name, bytes);
        if (!found.empty()) differences[stage] = found;
        if (!to_write_.empty()) write_whole_file(to_write_ / name, {bytes});
    }
    return differences;
}

}  // namespace moeq::cli
