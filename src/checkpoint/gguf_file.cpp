#include "checkpoint/gguf_file.hpp"

#include <algorithm>
#include <bit>

#include "checkpoint/gguf_types.hpp"
#include "checkpoint/limits.hpp"
#include "support/arithmetic.hpp"

namespace moeq::gguf {
namespace {

constexpr int64_t kMaxAlignment = 1 << 30;
constexpr int kMaxArrayDepth = 8;

enum ValueType : uint32_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };
constexpr uint64_t kValueBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

class HeaderReader {
  public:
    explicit HeaderReader(const MappedFile& file) : file_(file) {}

    uint64_t position() const { return position_; }

    template <class T>
    T read() {
        return load<T>(take(1, sizeof(T)));
    }
    std::string_view read_string() {
        const auto length = read<uint64_t>();
        return {take(length, 1), length};
    }
    uint64_t read_count(const char* what, uint64_t limit) {
        const auto count = read<uint64_t>();
        if (count > limit) file_.reject("claims ", count, " ", what, ", and the limit is ", limit);
        return count;
    }

    void read_signature() {
        if (!file_.text().starts_with("GGUF")) file_.reject("is not a GGUF file");
        take(4, 1);
        const auto version = read<uint32_t>();
        if (version != 0 && (version & 0xFFFF) == 0) file_.reject("is big-endian; only little-endian files are read");
        if (version != 2 && version != 3) file_.reject("has GGUF version ", version, "; 2 and 3 are read");
    }

    File::Value read_value(std::string_view key) {
        const uint32_t type = read_type(key);
        switch (type) {
            case kBool:
            case kU8: return int64_t{read<uint8_t>()};
            case kI8: return int64_t{read<int8_t>()};
            case kU16: return int64_t{read<uint16_t>()};
            case kI16: return int64_t{read<int16_t>()};
            case kU32: return int64_t{read<uint32_t>()};
            case kI32: return int64_t{read<int32_t>()};
            case kU64: return static_cast<int64_t>(std::min<uint64_t>(read<uint64_t>(), INT64_MAX));
            case kI64: return read<int64_t>();
            case kString: return read_string();
            case kF32: return double{read<float>()};
            case kF64: return read<double>();
            default: break;
        }
        const uint32_t element_type = read_type(key);
        const auto count = read<uint64_t>();
        if (element_type == kF32) return File::Reals(take(count, 4), 4 * count);
        if (element_type == kBool || element_type == kU32 || element_type == kI32) {
            const uint64_t size = kValueBytes[element_type];
            return File::Integers{take(count, size), static_cast<uint32_t>(count), static_cast<uint32_t>(size)};
        }
        const char* first = take(0, 1);
        skip(key, element_type, count, 1);
        return element_type == kString ? File::Strings{first, count} : File::Value();
    }

    Tensor read_tensor() {
        Tensor tensor;
        tensor.name = read_string();
        const auto rank = read<uint32_t>();
        if (rank > tensor.dims.size()) file_.reject("tensor ", quote(tensor.name), " has ", rank, " dimensions");
        uint64_t elements = 1;
        for (uint32_t d = 0; d < rank; ++d) {
            const auto size = read<uint64_t>();
            if (size > limits::kElements / elements)
                file_.reject("tensor ", quote(tensor.name), " is impossibly large");
            elements *= std::max<uint64_t>(size, 1);
            tensor.dims[d] = static_cast<int64_t>(size);
        }
        tensor.type = read<uint32_t>();
        tensor.offset = read<uint64_t>();
        return tensor;
    }

  private:
    const char* take(uint64_t count, uint64_t size) {
        if (count > (file_.bytes().size() - position_) / size) file_.reject("is cut short inside its header");
        const auto* bytes = file_.text().data() + position_;
        position_ += count * size;
        if (position_ > limits::kHeaderBytes) file_.reject("has a header of over ", limits::kHeaderBytes >> 20, " MiB");
        return bytes;
    }

    uint32_t read_type(std::string_view key) {
        const auto type = read<uint32_t>();
        if (type > kF64) file_.reject("key ", quote(key), " has unknown type ", type);
        return type;
    }

    // NOLINTNEXTLINE(misc-no-recursion): bounded by kMaxArrayDepth
    void skip(std::string_view key, uint32_t type, uint64_t count, int depth) {
        if (depth > kMaxArrayDepth) file_.reject("key ", quote(key), " nests arrays too deeply");
        if (kValueBytes[type] != 0) {
            take(count, kValueBytes[type]);
            return;
        }
        for (uint64_t i = 0; i < count; ++i) {
            if (type == kString) {
                read_string();
            } else {
                const uint32_t element_type = read_type(key);
                skip(key, element_type, read<uint64_t>(), depth + 1);
            }
        }
    }

    const MappedFile& file_;
    uint64_t position_ = 0;
};

}  // namespace

File::File(const std::filesystem::path& path, Extent extent) : mapping_(path) {
    HeaderReader reader(mapping_);
    reader.read_signature();
    const uint64_t tensor_count = reader.read_count("tensors", limits::kTensors);
    const uint64_t key_count = reader.read_count("keys", limits::kKeys);
    for (uint64_t i = 0; i < key_count; ++i) {
        const std::string_view key = reader.read_string();
        if (!metadata_.emplace(key, reader.read_value(key)).second) mapping_.reject("repeats key ", quote(key));
    }
    for (uint64_t i = 0; i < tensor_count; ++i) tensors_.push_back(reader.read_tensor());
    header_bytes_ = static_cast<int64_t>(reader.position());
    MappedFile::release(mapping_.bytes().first(header_bytes_));  // mostly the tokenizer
    locate_tensors(extent);
}

// Forks of ggml give its type numbers to other layouts. Sizes that disagree with the offsets are the only sign.
void File::locate_tensors(Extent extent) {
    const int64_t alignment = integer("general.alignment").value_or(32);
    if (alignment < 1 || alignment > kMaxAlignment || !std::has_single_bit(static_cast<uint64_t>(alignment))) {
        mapping_.reject("general.alignment is ", alignment, ", which is not a power of two");
    }
    const uint64_t start = std::min<uint64_t>(round_up(header_bytes_, alignment), mapping_.bytes().size());
    const std::span<const std::byte> data = mapping_.bytes().subspan(start);

    std::stable_sort(tensors_.begin(), tensors_.end(), [](auto& a, auto& b) { return a.offset < b.offset; });
    if (!tensors_.empty() && tensors_[0].offset != 0) {
        mapping_.reject("tensor ", quote(tensors_[0].name), " is the first, and has offset ", tensors_[0].offset);
    }
    for (size_t i = 0; i < tensors_.size(); ++i) {
        Tensor& tensor = tensors_[i];
        const Type* type = find_type(tensor.type);
        if (type == nullptr) continue;
        const auto& dims = tensor.dims;
        if (dims[0] % type->block_cols != 0) {
            mapping_.reject("tensor ", quote(tensor.name), " has ", dims[0], " columns, and ", type->name,
                            " needs a multiple of ", type->block_cols);
        }
        const uint64_t bytes = dims[0] / type->block_cols * type->block_bytes * dims[1] * dims[2] * dims[3];
        const bool last = i + 1 == tensors_.size();
        const uint64_t end = last ? std::max<uint64_t>(data.size(), tensor.offset) : tensors_[i + 1].offset;
        const uint64_t room = end - tensor.offset;
        const uint64_t padded = round_up(bytes, alignment);
        if (last ? room > padded && type->block_cols > 1 : room != padded) {
            mapping_.reject("tensor ", quote(tensor.name), " takes ", room, " bytes, and as ", type->name, " needs ",
                            bytes, ": the file is damaged, or from a fork that gives type ", type->id,
                            " another layout");
        }
        if (tensor.offset <= data.size() && bytes <= data.size() - tensor.offset) {
            tensor.data = data.subspan(tensor.offset, bytes);
        } else if (extent == Extent::headers && std::max(tensor.offset, bytes) <= limits::kElements) {
            missing_bytes_ = static_cast<int64_t>(tensor.offset + bytes - data.size());
            tensor.data = {data.data(), bytes};  // only its size is true
        } else {
            mapping_.reject("is cut short: tensor ", quote(tensor.name), " runs past its end, at byte ",
                            mapping_.bytes().size());
        }
    }
}

template <class T>
std::optional<T> File::find(std::string_view key, const char* type_name) const {
    const auto entry = metadata_.find(key);
    if (entry == metadata_.end()) return std::nullopt;
    if (!std::holds_alternative<T>(entry->second)) mapping_.reject("key ", quote(key), " must be ", type_name);
    return std::get<T>(entry->second);
}

std::optional<int64_t> File::integer(std::string_view key) const { return find<int64_t>(key, "an integer"); }

std::optional<int64_t> File::integer_for(std::string_view key, size_t index) const {
    const auto entry = metadata_.find(key);
    if (entry == metadata_.end()) return std::nullopt;
    if (const auto* whole = std::get_if<int64_t>(&entry->second)) return *whole;
    const auto* array = std::get_if<Integers>(&entry->second);
    if (array == nullptr || index >= array->count) return std::nullopt;
    return array->size == 1 ? array->bytes[index] : load<int32_t>(array->bytes + 4 * index);
}

std::optional<double> File::real(std::string_view key, size_t index) const {
    const auto entry = metadata_.find(key);
    if (entry == metadata_.end()) return std::nullopt;
    if (const auto* whole = std::get_if<int64_t>(&entry->second)) return static_cast<double>(*whole);
    const auto* array = std::get_if<Reals>(&entry->second);
    if (array == nullptr) return find<double>(key, "a number");
    if (index >= array->size() / 4) mapping_.reject("key ", quote(key), " has no element ", index);
    return load<float>(&(*array)[4 * index]);
}

std::optional<std::string_view> File::string(std::string_view key) const {
    return find<std::string_view>(key, "a string");
}

std::vector<int64_t> File::integers(std::string_view key) const {
    std::vector<int64_t> values(find<Integers>(key, "an array of 32-bit integers").value_or(Integers()).count);
    for (size_t i = 0; i < values.size(); ++i) values[i] = integer_for(key, i).value_or(0);
    return values;
}

std::vector<std::string_view> File::strings(std::string_view key) const {
    auto [next, count] = find<Strings>(key, "an array of strings").value_or(Strings());
    if (count > limits::kTensors) mapping_.reject("key ", quote(key), " has over ", limits::kTensors, " strings");
    std::vector<std::string_view> values(count);
    for (std::string_view& value : values) {
        value = {next + 8, load<uint64_t>(next)};
        next += 8 + value.size();
    }
    return values;
}

}  // namespace moeq::gguf
