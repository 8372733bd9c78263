#pragma once

// JSON from strangers: its size is checked before the parser sees it, and long lists are never held whole.

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "checkpoint/mapped_file.hpp"

namespace moeq::hf {

using Json = nlohmann::json;

struct JsonSize {
    int64_t members = 0;  ///< Of the outer object.
    int64_t values = 0;
};

/// Checks the limits in one quick pass.
JsonSize measure_json(const MappedFile& file, std::string_view text, int64_t most_values);

/// The object in a small file, as Python writes it.
Json parse_config(const MappedFile& file);

/// The members of the outer object have depth 1.
class JsonVisitor {
  public:
    virtual ~JsonVisitor() = default;

    virtual void key(int depth, std::string& name) = 0;
    /// An array or an object comes empty, and its members follow.
    virtual void value(int depth, const Json& value) = 0;
    /// Of an array or an object.
    virtual void end(int /*depth*/) {}
};

/// `text` is an object in the file's mapping, and has been measured.
void visit_json(const MappedFile& file, std::string_view text, JsonVisitor& visitor);

}  // namespace moeq::hf
