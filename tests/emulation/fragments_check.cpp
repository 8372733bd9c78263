// Compares the emulation's fragment layouts with CuTe's, since a kernel and the emulation could share a mistake.

#include <cstdio>
#include <cute/tensor.hpp>

#include "fragments.hpp"

namespace {

using namespace cute;
using namespace moeq::emulation;

int checked = 0;
int wrong = 0;

void expect(bool same, const char* what) {
    ++checked;
    if (!same && wrong++ < 10) std::printf("%s differs\n", what);
}

/// CuTe's layouts take (thread, element) to row + rows * k.
template <class Layout>
void compare(const char* what, int rows, auto ours) {
    for (int thread = 0; thread < size<0>(Layout{}); ++thread) {
        for (int index = 0; index < size<1>(Layout{}); ++index) {
            const Element element = ours(thread, index);
            expect(Layout{}(thread, index) == element.row + rows * element.k, what);
        }
    }
}

template <class Instruction, bool BInRegisters = true>
void compare_instruction(const char* what, int per_word) {
    using Traits = MMA_Traits<Instruction>;
    const int rows = size<0>(typename Traits::Shape_MNK{});
    compare<typename Traits::ALayout>(what, rows, [=](int thread, int i) { return a_element(thread, i, per_word); });
    compare<typename Traits::CLayout>(what, rows, sum_element);
    if constexpr (BInRegisters) {
        compare<typename Traits::BLayout>(what, 8, [=](int lane, int i) { return b_element(lane, i, per_word); });
    }
}

template <class Scale, int ScaleCols>
void compare_fp4(const char* what) {
    using Instruction = SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, Scale, ScaleCols>;
    compare_instruction<Instruction>(what, 8);
    for (int row = 0; row < 16; ++row)
        expect(typename MMA_Traits<Instruction>::SFALayout{}(a_scale_lane(row), 0) == row, what);
    for (int n = 0; n < 8; ++n) expect(typename MMA_Traits<Instruction>::SFBLayout{}(b_scale_lane(n), 0) == n, what);
}

}  // namespace

int main() {
    constexpr auto kK = GMMA::Major::K;
    compare_instruction<SM80_16x8x16_F32BF16BF16F32_TN>("mma bf16", 2);
    compare_instruction<SM80_16x8x32_S32U8S8S32_TN>("mma int8", 4);
    compare_instruction<SM80_16x8x16_S32U8S8S32_TN>("mma int8 of 16 columns", 4);
    compare_instruction<SM89_16x8x32_F32E4M3E4M3F32_TN>("mma e4m3", 4);
    compare_instruction<SM90_64x64x16_F32BF16BF16_RS<kK, kK>, false>("wgmma bf16", 2);
    compare_instruction<SM90_64x64x32_F32E4M3E4M3_RS_TN<>, false>("wgmma e4m3", 4);
    compare_fp4<float_ue8m0_t, 32>("mma mxfp4");
    compare_fp4<float_ue4m3_t, 16>("mma nvfp4");
    const auto swizzle = GMMA::Layout_K_SW128_Atom<uint8_t>{}.layout_a();
    for (unsigned address = 0; address < 4096; ++address)
        expect(swizzle(address) == swizzle_128(address), "the swizzle");
    std::printf("%d checked, %d wrong\n", checked, wrong);
    return wrong == 0 ? 0 : 1;
}
