#include "checkpoint/json.hpp"

#include <algorithm>

#include "checkpoint/limits.hpp"

namespace moeq::hf {
namespace {

[[noreturn]] void reject_syntax(const MappedFile& file, const Json::exception& error) {
    file.reject("is not valid JSON: ", printable(std::string_view(error.what()).substr(0, 200)));
}

/// Python writes Infinity and NaN bare, which JSON forbids, and Nemotron-H's configs have one. As strings they parse,
/// and a key that moeq reads still refuses them.
std::string quote_non_finite(std::string_view rest) {
    constexpr std::string_view kWords[] = {"Infinity", "-Infinity", "NaN"};
    std::string text;
    for (bool in_string = false; !rest.empty();) {
        const auto* word = std::ranges::find_if(kWords, [&](std::string_view w) { return rest.starts_with(w); });
        const bool bare = !in_string && word != std::end(kWords);
        const std::string_view piece = bare ? *word : rest.substr(0, rest[0] == '\\' ? 2 : 1);
        text.append(bare ? "\"" : "").append(piece).append(bare ? "\"" : "");
        in_string ^= piece == "\"";
        rest.remove_prefix(piece.size());
    }
    return text;
}

/// From the parser's events to a visitor's.
class Events final : public Json::json_sax_t {
  public:
    Events(const MappedFile& file, std::string_view text, JsonVisitor& visitor)
        : file_(file), text_(text), visitor_(visitor) {}

    bool null() override { return give(nullptr); }
    bool boolean(bool value) override { return give(value); }
    bool number_integer(int64_t value) override { return give(value); }
    bool number_unsigned(uint64_t value) override { return give(value); }
    bool number_float(double value, const std::string& /*text*/) override { return give(value); }
    bool binary(binary_t& /*bytes*/) override { return give(nullptr); }
    bool string(std::string& value) override {
        string_.get_ref<std::string&>() = value;
        return give(string_);
    }
    bool start_object(size_t /*count*/) override { return start(object_); }
    bool start_array(size_t /*count*/) override { return start(array_); }
    bool end_object() override { return end_array(); }
    bool end_array() override {
        visitor_.end(--depth_);
        return true;
    }
    bool key(std::string& name) override {
        if (++keys_ % (1 << 16) == 0) MappedFile::release(std::as_bytes(std::span(text_)));
        visitor_.key(depth_, name);
        return true;
    }
    bool parse_error(size_t /*at*/, const std::string& /*token*/, const Json::exception& error) override {
        reject_syntax(file_, error);
    }

  private:
    bool give(const Json& value) {
        if (depth_ == 0 && !value.is_object()) file_.reject("holds no JSON object");
        if (depth_ > 0) visitor_.value(depth_, value);
        return true;
    }
    bool start(const Json& empty) {
        give(empty);
        ++depth_;
        return true;
    }

    const MappedFile& file_;
    std::string_view text_;
    JsonVisitor& visitor_;
    Json string_ = "", object_ = Json::object(), array_ = Json::array();  // kept, since making one allocates
    int depth_ = 0;
    int64_t keys_ = 0;
};

}  // namespace

JsonSize measure_json(const MappedFile& file, std::string_view text, int64_t most_values) {
    int64_t values = 0, members = 0, run_start = 0;
    int depth = 0;
    bool in_string = false;
    for (int64_t at = 0; at < std::ssize(text); ++at) {
        const char c = text[at];
        if (c == '"') {
            in_string = !in_string;
            run_start = at;
        } else if (at - run_start > limits::kJsonRunBytes) {
            file.reject("has a JSON string, or a gap between two, of over ", limits::kJsonRunBytes >> 20, " MiB");
        } else if (in_string) {
            at += c == '\\' ? 1 : 0;
        } else if (c == '{' || c == '[' || c == ',') {
            if (c != ',' && ++depth > limits::kJsonDepth) file.reject("nests JSON over ", limits::kJsonDepth, " deep");
            if (++values > most_values) file.reject("has over ", most_values, " JSON values");
        } else {
            depth -= c == '}' || c == ']' ? 1 : 0;
            members += c == ':' && depth == 1 ? 1 : 0;
        }
    }
    return {members, values};
}

Json parse_config(const MappedFile& file) {
    if (std::ssize(file.text()) > limits::kConfigBytes) file.reject("is over ", limits::kConfigBytes >> 20, " MiB");
    if (file.text().starts_with("\xFF\xFE") || file.text().starts_with("\xFE\xFF")) {
        file.reject("is in UTF-16; save it as UTF-8");
    }
    measure_json(file, file.text(), limits::kConfigValues);
    Json parsed;
    try {
        parsed = Json::parse(quote_non_finite(file.text()));
    } catch (const Json::exception& error) {
        reject_syntax(file, error);
    }
    if (!parsed.is_object()) file.reject("holds no JSON object");
    return parsed;
}

void visit_json(const MappedFile& file, std::string_view text, JsonVisitor& visitor) {
    Events events(file, text, visitor);
    Json::sax_parse(text, &events);
    MappedFile::release(std::as_bytes(std::span(text)));
}

}  // namespace moeq::hf
