#include "cuda/features.hpp"

#include <cstdlib>
#include <sstream>

#include "support/names.hpp"

namespace moeq::cuda {
namespace {

constexpr Named<bool Features::*> kFeatures[] = {
    {"wgmma", &Features::wgmma}, {"tma", &Features::bulk_copies}, {"pdl", &Features::dependent_launch}};

}  // namespace

Features Features::allowed() {
    const char* set = std::getenv("MOEQ_CUDA_WITHOUT");
    std::istringstream names(set != nullptr ? set : "");
    Features features;
    for (std::string name; std::getline(names, name, ',');) {
        if (!trimmed(name).empty()) features.*find_named(kFeatures, trimmed(name), "MOEQ_CUDA_WITHOUT").value = false;
    }
    return features;
}

std::string Features::missing() const {
    std::string names;
    for (const auto& [name, feature] : kFeatures) names += this->*feature ? "" : concat(names.empty() ? "" : ",", name);
    return names;
}

}  // namespace moeq::cuda
