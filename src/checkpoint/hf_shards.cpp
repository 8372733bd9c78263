#include "checkpoint/hf_shards.hpp"

#include <algorithm>
#include <iomanip>
#include <regex>
#include <set>

#include "checkpoint/json.hpp"
#include "checkpoint/limits.hpp"

namespace moeq::hf {
namespace {

constexpr size_t kLongestName = 1024;

/// Collects the files of an index's weight_map.
class IndexReader : public JsonVisitor {
  public:
    explicit IndexReader(const MappedFile& index) : index_(index) {}

    void key(int depth, std::string& name) override {
        if (depth == 1) in_map_ = name == "weight_map";
    }
    void value(int depth, const Json& value) override {
        if (!in_map_) return;
        if (depth == 1 && !value.is_object()) index_.reject("has no weight_map");
        if (depth == 1) return;
        if (!value.is_string())
            index_.reject("has a weight_map with ", value.type_name(), " in place of a file's name");
        const auto& name = value.get_ref<const std::string&>();
        if (name.size() > kLongestName) index_.reject("names ", quote(name), ", which is too long for a file");
        if (!names.insert(name).second) return;
        if (std::ssize(names) > limits::kShards) index_.reject("names over ", limits::kShards, " shards");
        const std::filesystem::path path(name);
        if (path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end() ||
            name.find('\0') != name.npos) {
            index_.reject("names ", quote(name), ", which is outside its folder");
        }
    }

    std::set<std::string> names;

  private:
    const MappedFile& index_;
    bool in_map_ = false;
};

std::set<std::string> names_in_index(const MappedFile& index) {
    if (std::ssize(index.text()) > limits::kIndexBytes) index.reject("is over ", limits::kIndexBytes >> 20, " MiB");
    measure_json(index, index.text(), limits::kAllEntries + limits::kKeys);
    IndexReader reader(index);
    visit_json(index, index.text(), reader);
    if (reader.names.empty()) index.reject("has no weight_map");
    return reader.names;
}

/// Adds the rest of a series such as `model-00002-of-00005.safetensors`, so that a missing shard is noticed.
void add_series(const std::string& name, std::set<std::string>& names) {
    static const std::regex numbered(R"((.*-)(\d{5})(-of-(\d{5})\.safetensors))");
    std::smatch parts;
    if (!std::regex_match(name, parts, numbered)) return;
    // A series that starts at 0 may end at either count - 1 or count.
    const int count = std::stoi(parts[4]);
    const auto shard = [&](int number) {
        return concat(parts.str(1), std::setfill('0'), std::setw(5), number, parts.str(3));
    };
    for (int number = 1; number < count; ++number) names.insert(shard(number));
    if (!names.contains(shard(0))) names.insert(shard(count));
}

}  // namespace

std::vector<MappedFile> open_shards(const std::filesystem::path& folder) {
    std::error_code unreadable;
    std::set<std::string> names;
    if (const auto index = folder / "model.safetensors.index.json"; exists(symlink_status(index, unreadable))) {
        names = names_in_index(MappedFile(index));
    } else if (exists(folder / "model.safetensors", unreadable)) {
        names = {"model.safetensors"};
    } else {
        for (const auto& entry : std::filesystem::directory_iterator(folder, unreadable)) {
            const std::string name = entry.path().filename();
            if (name.ends_with(".safetensors") && !name.starts_with(".")) names.insert(name);
        }
        if (!names.empty()) add_series(std::string(*names.rbegin()), names);
    }
    if (names.empty()) fail(Status::bad_file, printable(folder.native()), ": has no .safetensors files");
    if (std::ssize(names) > limits::kShards) {
        fail(Status::bad_file, printable(folder.native()), ": has over ", limits::kShards, " shards");
    }
    std::vector<MappedFile> shards;
    shards.reserve(names.size());
    for (const std::string& name : names) shards.emplace_back(folder / name);
    return shards;
}

}  // namespace moeq::hf
