#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "checkpoint/json.hpp"
#include "checkpoint/ledger.hpp"
#include "moeq/weights.hpp"
#include "support/names.hpp"

namespace moeq::hf {

/// A JSON object that remembers which keys were asked for. Errors name the file and the key. A null counts as absent.
class Section {
  public:
    Section(const MappedFile& file, const Json& object, std::string path = "")
        : file_(&file), object_(&object), path_(std::move(path)) {}

    const Json* find(const char* key) const {
        const auto found = object_->find(key);
        if (found == object_->end() || found->is_null()) return nullptr;
        ledger_.use(found.key());
        return &*found;
    }
    std::optional<Section> section(const char* key) const {
        const Json* value = checked(key, &Json::is_object, "an object");
        return value != nullptr ? std::optional(Section(*file_, *value, concat(path_, key, "."))) : std::nullopt;
    }
    std::optional<std::string> text(const char* key) const {
        return get<std::string>(key, &Json::is_string, "a string");
    }
    std::optional<bool> flag(const char* key) const { return get<bool>(key, &Json::is_boolean, "true or false"); }
    std::optional<float> real(const char* key) const { return get<float>(key, &Json::is_number, "a number"); }
    std::optional<int64_t> integer(const char* key) const {
        return get<int64_t>(key, &Json::is_number_integer, "an integer");
    }
    const Json* list(const char* key) const { return checked(key, &Json::is_array, "a list"); }

    /// The first of the keys that is there, or else the first.
    const char* first_of(std::initializer_list<const char*> keys) const {
        const auto* found = std::ranges::find_if(keys, [&](const char* key) { return find(key) != nullptr; });
        return found != keys.end() ? *found : *keys.begin();
    }
    /// Under any of the keys. Hunyuan repeats it for each layer.
    int count(std::initializer_list<const char*> keys, int64_t most) const {
        const char* key = first_of(keys);
        const Json* all = find(key);
        if (all == nullptr) file_->reject("has no ", key);
        const bool repeated = all->is_array() && !all->empty() && all->front().is_number_integer();
        if (repeated && std::ranges::count(*all, all->front()) != std::ssize(*all))
            file_->refuse(key, " differs from layer to layer");
        const int64_t value = repeated ? all->front().get<int64_t>() : integer(key).value_or(0);
        if (value < 1 || value > most) file_->reject(key, " is ", value, ", and must be from 1 to ", most);
        return static_cast<int>(value);
    }
    std::optional<BlockShape> block(const char* key) const {
        const Json* sides = find(key);
        if (sides == nullptr) return std::nullopt;
        const auto is_side = [](const Json& side) {
            return side.is_number_integer() && side >= 1 && side <= INT32_MAX;
        };
        if (!sides->is_array() || sides->size() != 2 || !is_side(sides->at(0)) || !is_side(sides->at(1))) {
            file_->reject(path_, key, " must be two positive integers");
        }
        return BlockShape{sides->at(0), sides->at(1)};
    }
    /// The entry that has this name, which is the value of `key`.
    const auto& known(const auto& entries, const char* key, const std::string& name) const {
        for (const auto& entry : entries) {
            if (name == entry.name) return entry;
        }
        file_->refuse(path_, key, " ", quote(name), " is not one of ", list_names(entries));
    }

    /// Calls `visit(name, section)` for each object in the list or the object at `key`.
    // NOLINTNEXTLINE(misc-no-recursion): bounded by limits::kJsonDepth
    void for_each_member(const char* key, auto visit) const {
        const Json* members = find(key);
        if (members == nullptr || !members->is_structured()) return;
        for (const auto& member : members->items()) {
            const std::string path = concat(path_, key, ".", printable(member.key().substr(0, 200)), ".");
            if (member.value().is_object()) visit(member.key(), Section(*file_, member.value(), path));
        }
    }
    /// Calls `visit(key, value)` for each that was not asked for, unless it is null or empty.
    // NOLINTNEXTLINE(misc-no-recursion): bounded by limits::kJsonDepth
    void for_each_unread(auto visit) const {
        for (const auto& member : object_->items()) {
            if (!member.value().empty() && !ledger_.used(member.key())) visit(member.key(), member.value());
        }
    }

    const MappedFile& file() const { return *file_; }
    /// The keys that lead here, each with a full stop.
    const std::string& path() const { return path_; }

  private:
    using Test = bool (Json::*)() const;

    const Json* checked(const char* key, Test test, const char* kind) const {
        const Json* value = find(key);
        if (value != nullptr && !(value->*test)())
            file_->reject(path_, key, " must be ", kind, ", not ", value->type_name());
        return value;
    }
    template <class T>
    std::optional<T> get(const char* key, Test test, const char* kind) const {
        const Json* value = checked(key, test, kind);
        return value != nullptr ? std::optional(value->get<T>()) : std::nullopt;
    }

    const MappedFile* file_;
    const Json* object_;
    std::string path_;
    mutable Ledger ledger_;
};

}  // namespace moeq::hf
