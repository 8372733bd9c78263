#include "checkpoint/hf_config.hpp"
#include "moe/arguments.hpp"
#include "support.hpp"

void moeq::fuzz::read_input(std::string_view input) {
    const hf::Config config(put("config.json", input).parent_path());
    check_routing(config.routing, config.experts);
}
