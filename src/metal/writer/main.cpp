// Writes every format's decoder in the Metal Shading Language, which has neither the inheritance nor the lambdas that
// formats are made with. It runs each format's own decoder on a lane that writes down what is done to it.
//
//   moeq_write_decoders OUTPUT

#include <fstream>
#include <iostream>

#include "formats/list.hpp"
#include "metal/writer/lane.hpp"

namespace moeq::metal::writer {
namespace {

constexpr int kStepCols = 32;

template <class F>
std::string integer_decoder() {
    constexpr int kSteps = F::kBlockCols / kStepCols, kGroups = kStepCols / F::kGroupCols;
    constexpr bool kBiased = F::kZero == format::kHasBias;
    std::string text = concat("    device const uchar* const block = block_of(bank, row, step / ", kSteps, ", ",
                              F::kBlockBytes, ");\n    uint codes[8];\n    float scales[", kGroups, "];\n");
    if (kBiased) text += concat("    float biases[", kGroups, "];\n");
    text += concat("    switch (step % ", kSteps, ") {\n");
    for (int step = 0; step < kSteps; ++step) {
        body = {};
        Lane<F> lane;
        if constexpr (F::kCodebook) F::look_up(lane, step);
        for (int quad = 0; quad < 8; ++quad) body.assign(concat("codes[", quad, "]"), F::codes(lane, step, quad).name);
        for (int group = 0; group < kGroups; ++group) {
            body.assign(concat("scales[", group, "]"), F::scale(lane, step, group).name);
            if constexpr (kBiased) body.assign(concat("biases[", group, "]"), F::bias(lane, step, group).name);
        }
        text += concat("        ", step + 1 < kSteps ? concat("case ", step) : "default", ": {\n",
                       body.text("            "), "            break;\n        }\n");
    }
    const std::string group = concat("[col / ", F::kGroupCols, "]");
    const std::string weight = kBiased ? concat("fma(scales", group, ", code_at(codes, col), biases", group, ")")
                                       : concat("scales", group, " * (code_at(codes, col) - ", F::kZero, ".0f)");
    return concat(text, "    }\n    UNROLL\n    for (int col = 0; col < kLanes; ++col) out[col] = ", weight, ";\n");
}

/// A step is several blocks. Those past the row's end repeat its last.
template <class F>
std::string float_decoder() {
    body = {};
    for (int col = 0; col < F::kBlockCols; ++col) {
        Traced<float> weight = F::value(Lane<F>(), col);
        if (F::kSideFactor != 0) weight = weight * (Lane<F>::side("side_scale", 0) * F::kSideFactor);
        body.assign(concat("out[first + ", col, "]"), weight.name);
    }
    return concat("    UNROLL\n    for (int first = 0; first < kLanes; first += ", F::kBlockCols, ") {\n",
                  "        const int index = min(step * kLanes + first, bank.cols - 1) / ", F::kBlockCols, ";\n",
                  "        device const uchar* const block = block_of(bank, row, index, ", F::kBlockBytes, ");\n",
                  body.text("        "), "    }\n");
}

/// `decode` takes a position in the list.
template <class... Formats>
std::string decoders(format::List<Formats...> /*list*/) {
    constexpr const char* kParameters = "constant Bank& bank, Row row, int step, thread float* out) {\n";
    std::string functions, cases;
    std::map<std::string, std::string> names;  // by their code, which some formats share
    int index = 0;
    const auto add = [&]<class F>() {
        std::string code;
        if constexpr (F::kInteger) {
            code = integer_decoder<F>();
        } else {
            code = float_decoder<F>();
        }
        const auto [entry, is_new] = names.try_emplace(code, concat("decode_", index, "_", F::kName));
        if (is_new) functions += concat("inline void ", entry->second, "(", kParameters, code, "}\n\n");
        cases += concat("        case ", index++, ": ", entry->second, "(bank, row, step, out); break;\n");
    };
    (add.template operator()<Formats>(), ...);
    return concat("// Written by src/metal/writer, from src/formats.\n\n", tables, functions,
                  "inline void decode(int format, ", kParameters, "    switch (format) {\n", cases, "    }\n}\n");
}

}  // namespace
}  // namespace moeq::metal::writer

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
    std::ofstream out(argc == 2 ? argv[1] : "");
    out << moeq::metal::writer::decoders(moeq::format::All{}) << std::flush;
    if (!out) std::cerr << "moeq_write_decoders: name one file that can be written\n";
    return out ? 0 : 1;
}
