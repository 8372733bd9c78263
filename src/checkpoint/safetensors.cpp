#include "checkpoint/safetensors.hpp"

#include <algorithm>
#include <iomanip>
#include <regex>
#include <set>

#include "support/arithmetic.hpp"
#include "support/names.hpp"

namespace moeq::hf {
namespace {

// The format's own limit, and far above any real model's.
constexpr uint64_t kMaxJsonBytes = 100'000'000;
constexpr int64_t kMaxElements = int64_t{1} << 48;

constexpr Named<int> kTypeBits[] = {{"F64", 64},    {"F32", 32},    {"F16", 16}, {"BF16", 16}, {"F8_E4M3", 8},
                                    {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F4", 4},   {"I64", 64},  {"I32", 32},
                                    {"I16", 16},    {"I8", 8},      {"U64", 64}, {"U32", 32},  {"U16", 16},
                                    {"U8", 8},      {"BOOL", 8}};

void check_not_a_pointer(const MappedFile& file) {
    const std::string_view text(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size());
    if (text.starts_with("version https://git-lfs")) file.reject("is a Git LFS pointer: run `git lfs pull`");
}

std::vector<int64_t> sizes_in(const Tensor& tensor, const Json& entry, const char* key) {
    const auto is_size = [](const Json& size) {
        return size.is_number_unsigned() && size.get<uint64_t>() <= kMaxElements;
    };
    const auto found = entry.find(key);
    if (found == entry.end() || !found->is_array() || !std::all_of(found->begin(), found->end(), is_size)) {
        tensor.reject("has no list of sizes for ", key);
    }
    return found->get<std::vector<int64_t>>();
}

void read_entry(Tensor& tensor, const Json& entry, std::span<const std::byte> data) {
    if (!entry.contains("dtype") || !entry["dtype"].is_string()) tensor.reject("has no dtype");
    tensor.dtype = entry["dtype"];
    tensor.shape = sizes_in(tensor, entry, "shape");
    const std::vector<int64_t> offsets = sizes_in(tensor, entry, "data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1]) tensor.reject("has data_offsets ", spell(offsets));
    if (offsets[1] > std::ssize(data)) {
        tensor.file->reject("is cut short: tensor ", quote(tensor.name), " runs past its end, at byte ",
                            tensor.file->bytes().size());
    }
    tensor.data = data.subspan(offsets[0], offsets[1] - offsets[0]);

    int64_t elements = 1;
    for (const int64_t size : tensor.shape) {
        if (size > kMaxElements / std::max<int64_t>(elements, 1)) tensor.reject("is impossibly large");
        elements *= size;
    }
    for (const auto& [name, bits] : kTypeBits) {
        if (tensor.dtype == name && elements * bits != 8 * std::ssize(tensor.data)) {
            tensor.reject("takes ", tensor.data.size(), " bytes, and ", name, " of shape ", spell(tensor.shape),
                          " needs ", elements * bits / 8);
        }
    }
}

void add_tensors(const MappedFile& file, Tensors& all) {
    check_not_a_pointer(file);
    const std::span<const std::byte> bytes = file.bytes();
    const uint64_t length = bytes.size() > 8 ? load<uint64_t>(bytes.data()) : 0;
    if (length == 0 || length > kMaxJsonBytes)
        file.reject("is not a safetensors file with a header of at most ", kMaxJsonBytes, " bytes");
    if (length > bytes.size() - 8) file.reject("is cut short inside its header");
    const Json header = parse_object(file, bytes.subspan(8, length));
    MappedFile::release(bytes.first(8 + length));

    std::vector<const Tensor*> by_offset;
    for (const auto& [name, entry] : header.items()) {
        if (name == "__metadata__") continue;
        const auto [at, added] = all.try_emplace(name);
        if (!added)
            file.reject("repeats tensor ", quote(name), " of ", printable(at->second.file->path().filename().native()));
        Tensor& tensor = at->second;
        tensor.name = at->first;
        tensor.file = &file;
        read_entry(tensor, entry, bytes.subspan(8 + length));
        if (!tensor.data.empty()) by_offset.push_back(&tensor);
    }
    std::ranges::sort(by_offset, {}, [](const Tensor* tensor) { return tensor->data.data(); });
    for (size_t i = 1; i < by_offset.size(); ++i) {
        const Tensor& before = *by_offset[i - 1];
        if (before.data.data() + before.data.size() > by_offset[i]->data.data())
            by_offset[i]->reject("overlaps ", quote(before.name));
    }
}

std::set<std::string> names_in_index(const MappedFile& index) {
    const Json whole = parse_object(index);
    const auto map = whole.find("weight_map");
    if (map == whole.end() || !map->is_object() || map->empty()) index.reject("has no weight_map");
    std::set<std::string> names;
    for (const Json& name : *map) {
        if (!name.is_string()) index.reject("has a weight_map with ", name.type_name(), " in place of a file's name");
        names.insert(name.get<std::string>());
    }
    for (const std::string& name : names) {
        const std::filesystem::path path(name);
        if (path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end() ||
            name.find('\0') != name.npos) {
            index.reject("names ", quote(name), ", which is outside its folder");
        }
    }
    return names;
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

Json parse_object(const MappedFile& file, std::span<const std::byte> text) {
    check_not_a_pointer(file);
    if (text.size() > kMaxJsonBytes) file.reject("has over ", kMaxJsonBytes, " bytes of JSON");
    const auto* chars = reinterpret_cast<const char*>(text.data());
    Json parsed;
    try {
        parsed = Json::parse(chars, chars + text.size());
    } catch (const Json::exception& error) {
        file.reject("is not valid JSON: ", printable(std::string_view(error.what()).substr(0, 200)));
    }
    if (!parsed.is_object()) file.reject("holds no JSON object");
    return parsed;
}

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
    std::vector<MappedFile> shards;
    shards.reserve(names.size());
    for (const std::string& name : names) shards.emplace_back(folder / name);
    return shards;
}

Tensors list_tensors(const std::vector<MappedFile>& shards) {
    Tensors all;
    for (const MappedFile& shard : shards) add_tensors(shard, all);
    return all;
}

std::string spell(const std::vector<int64_t>& shape) {
    std::string text;
    for (const int64_t size : shape) text += concat(text.empty() ? "" : ", ", size);
    return "[" + text + "]";
}

}  // namespace moeq::hf
