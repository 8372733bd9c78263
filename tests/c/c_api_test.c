/* The C API from C, through the shared library. With a top-2 GGUF file as its argument it also runs that file's first
 * layer on a token of ones, and prints the result. */

#include <moeq/moeq.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                               \
    do {                                                                                               \
        if (!(condition)) {                                                                            \
            fprintf(stderr, "line %d: %s; last error: %s\n", __LINE__, #condition, moeq_last_error()); \
            exit(1);                                                                                   \
        }                                                                                              \
    } while (0)
#define CHECK_OK(call) CHECK((call) == MOEQ_OK)
#define CHECK_FAILS(call, status, text) CHECK((call) == (status) && strstr(moeq_last_error(), text) != NULL)
#define ENDS_WITH(type, field) (offsetof(type, field) + sizeof(((type*)0)->field) == sizeof(type))

/* Two experts of 2 x 2: the identity, and twice the identity. */
static const float kBank[] = {1, 0, 0, 1, 2, 0, 0, 2};
static const float kToken[] = {3, -4};

static moeq_const_matrix input(const void* data, moeq_dtype dtype, int64_t cols) {
    const moeq_const_matrix matrix = {data, dtype, 1, cols, 0};
    return matrix;
}

static moeq_matrix output(void* data, moeq_dtype dtype, int64_t rows) {
    const moeq_matrix matrix = {data, dtype, rows, 2, 0};
    return matrix;
}

static moeq_weights* make_bank(int64_t experts) {
    const void* const buffers[] = {kBank, kBank + 4};
    moeq_weights_desc desc = MOEQ_WEIGHTS_DESC_INIT;
    desc.format = "f32";
    desc.shape = (moeq_shape){experts, 2, 2};
    desc.expert_data = buffers;
    desc.data_bytes = 4 * sizeof(float);
    moeq_weights* weights = NULL;
    CHECK_OK(moeq_weights_create(&desc, &weights));
    return weights;
}

static void count_and_run(void* regions, int workers, void (*work)(void*, int), void* job) {
    ++*(int*)regions;
    for (int worker = 0; worker < workers; ++worker) work(job, worker);
}

static void test_library(void) {
    int64_t bytes = 0;
    CHECK(strcmp(moeq_format_name(0), "f32") == 0 && moeq_format_name(1000) == NULL);
    CHECK(strcmp(moeq_format_from_gguf_type(12), "q4_k") == 0 && moeq_format_from_gguf_type(4) == NULL);
    CHECK(strcmp(moeq_isa_name(0), moeq_context_isa(NULL)) == 0 && moeq_isa_name(100) == NULL);
    CHECK(strcmp(moeq_device_name(0), "cpu") == 0 && moeq_device_name(1000) == NULL);
    CHECK(moeq_supports("Q4_K", NULL) && !moeq_supports("q4_k", "metal") && !moeq_supports(NULL, NULL));
    CHECK(moeq_format_row_bytes("q4_k", 512, &bytes) == MOEQ_OK && bytes == 288);
    CHECK(ENDS_WITH(moeq_context_options, ram_budget) && ENDS_WITH(moeq_weights_desc, hadamard_block) &&
          ENDS_WITH(moeq_options, repack) && ENDS_WITH(moeq_call_options, mask_count) &&
          ENDS_WITH(moeq_router_config, bias_count) && ENDS_WITH(moeq_experts_config, expert_map_count) &&
          ENDS_WITH(moeq_export_part, weights));
}

static void test_experts(void) {
    int regions = 0;
    moeq_context_options threads = MOEQ_CONTEXT_OPTIONS_INIT;
    threads.threads = 2;
    threads.executor = count_and_run;
    threads.executor_data = &regions;
    moeq_context* context = NULL;
    CHECK_OK(moeq_context_create(&threads, &context));
    moeq_options options = MOEQ_OPTIONS_INIT;
    options.context = context;

    moeq_weights* bank = make_bank(2);
    moeq_weights* packed = NULL;
    float values[8];
    CHECK_OK(moeq_weights_pack_widened(bank, context, &packed));
    moeq_weights_free(packed);
    CHECK_OK(moeq_weights_pack(bank, context, &packed));
    CHECK(moeq_weights_dequantize(bank, values, 8) == MOEQ_OK && values[7] == 2);
    CHECK(moeq_weights_unpack(packed, 1, values, 16) == MOEQ_OK && values[0] == 2);
    CHECK(moeq_weights_shape(packed).experts == 2 && strcmp(moeq_weights_format(packed), "f32") == 0);

    moeq_router_config routing = MOEQ_ROUTER_CONFIG_INIT;
    routing.top_k = 2;
    moeq_router* router = NULL;
    CHECK_OK(moeq_router_create(&routing, &options, &router));
    const float down_bias[] = {0, 0, 0, 10};
    moeq_experts_config config = MOEQ_EXPERTS_CONFIG_INIT;
    config.activation = MOEQ_RELU;
    config.down_bias = down_bias;
    moeq_experts* experts = NULL;
    CHECK_OK(moeq_experts_create(packed, bank, packed, &config, &options, &experts));
    moeq_weights_free(bank);
    moeq_weights_free(packed);
    moeq_context_free(context);

    const float logits[] = {1, 1};
    int64_t ids[2];
    float weights[2];
    float y[2];
    CHECK_OK(moeq_router_run(router, input(logits, MOEQ_F32, 2), output(ids, MOEQ_I64, 1), output(weights, MOEQ_F32, 1),
                             NULL));
    regions = 0;
    CHECK_OK(moeq_experts_run(experts, input(kToken, MOEQ_F32, 2), input(ids, MOEQ_I64, 2), input(weights, MOEQ_F32, 2),
                              output(y, MOEQ_F32, 1), NULL));
    CHECK(y[0] == (9 + 72) / 2.0F && y[1] == 5 && regions == 1);

    char text[6];
    CHECK(moeq_experts_explain(experts, 1, text, sizeof text) > sizeof text && strcmp(text, "gate:") == 0);
    moeq_router_free(router);
    moeq_experts_free(experts);
}

static void test_map_mask_submit_and_export(void) {
    moeq_context_options cut = MOEQ_CONTEXT_OPTIONS_INIT;
    cut.partitions = 2;
    moeq_context* context = NULL;
    CHECK(moeq_context_create(&cut, &context) == MOEQ_OK && moeq_context_partitions(context) == 2);
    moeq_options options = MOEQ_OPTIONS_INIT;
    options.context = context;
    const int32_t map[] = {1, 0, 1};
    moeq_experts_config config = MOEQ_EXPERTS_CONFIG_INIT;
    config.activation = MOEQ_RELU;
    config.expert_map = map;
    config.expert_map_count = 3;
    moeq_weights* bank = make_bank(2);
    moeq_experts* experts = NULL;
    CHECK_OK(moeq_experts_create(NULL, bank, bank, &config, &options, &experts));

    const int32_t ids[] = {2, 1};
    const float weights[] = {1, 1};
    const uint8_t mask[] = {0, 1, 0};
    const moeq_call_options call = {sizeof call, NULL, mask, 3};
    float y[2];
    moeq_pending* pending = NULL;
    CHECK_OK(moeq_experts_submit(experts, input(kToken, MOEQ_F32, 2), input(ids, MOEQ_I32, 2),
                                 input(weights, MOEQ_F32, 2), output(y, MOEQ_F32, 1), &call, &pending));
    CHECK(moeq_pending_wait(pending) == MOEQ_OK && moeq_pending_ready(pending) && y[0] == 12 && y[1] == 0);
    moeq_pending_free(pending);

    float up_row[2];
    moeq_weights* views[3];
    moeq_export_part first = MOEQ_EXPORT_PART_INIT, second = MOEQ_EXPORT_PART_INIT;
    first.gate_up = (moeq_buffer){up_row, sizeof up_row};
    second.weights = views;
    const moeq_export_part* const parts[] = {&first, &second};
    moeq_weights_desc down = MOEQ_WEIGHTS_DESC_INIT;
    CHECK_OK(moeq_experts_export(experts, 0, parts, 2));
    CHECK(up_row[0] == 2 && up_row[1] == 0 && views[0] == NULL && moeq_weights_describe(views[2], &down) == MOEQ_OK);
    CHECK(down.shape.rows == 2 && down.shape.cols == 1 && ((const float*)down.data)[1] == 2);
    second.end = 3;
    CHECK_FAILS(moeq_experts_export(experts, 0, parts + 1, 1), MOEQ_INVALID_ARGUMENT, "0 to 3");
    for (int i = 0; i < 3; ++i) moeq_weights_free(views[i]);
    moeq_experts_free(experts);
    moeq_weights_free(bank);
    moeq_context_free(context);
}

static void test_linear(void) {
    moeq_weights* bank = make_bank(2);
    moeq_weights* identity = make_bank(1);
    const moeq_weights* const members[] = {identity, identity};
    moeq_linear* indexed = NULL;
    moeq_linear* dense = NULL;
    moeq_linear_group* group = NULL;
    CHECK_OK(moeq_linear_create(bank, NULL, &indexed));
    CHECK_OK(moeq_linear_create(identity, NULL, &dense));
    CHECK_OK(moeq_linear_group_create(members, 2, NULL, &group));

    const moeq_const_matrix x = input(kToken, MOEQ_F32, 2);
    const int32_t ids[] = {1, -1};
    float y[4] = {9, 9, 9, 9};
    const moeq_matrix halves[] = {output(y, MOEQ_F32, 1), output(y + 2, MOEQ_F32, 1)};
    CHECK_OK(moeq_linear_run_indexed(indexed, x, input(ids, MOEQ_I32, 2), output(y, MOEQ_F32, 2), NULL));
    CHECK(y[0] == 6 && y[1] == -8 && y[2] == 0);
    CHECK(moeq_linear_run(dense, x, halves[0], NULL) == MOEQ_OK && y[0] == 3);
    CHECK(moeq_linear_group_run(group, x, halves, 2, NULL) == MOEQ_OK && y[3] == -4);
    CHECK_FAILS(moeq_linear_run(dense, input(kToken, 77, 2), halves[0], NULL), MOEQ_INVALID_ARGUMENT, "x must be");

    moeq_linear_group_free(group);
    moeq_linear_free(dense);
    moeq_linear_free(indexed);
    moeq_weights_free(identity);
    moeq_weights_free(bank);
}

static void test_errors_and_struct_sizes(void) {
    moeq_context_options options = MOEQ_CONTEXT_OPTIONS_INIT;
    moeq_context* context = NULL;
    options.threads = 3;
    options.device = "metal";
    CHECK_FAILS(moeq_context_create(&options, &context), MOEQ_UNSUPPORTED, "metal");
    options.size = offsetof(moeq_context_options, device); /* as if from a header without that field */
    CHECK(moeq_context_create(&options, &context) == MOEQ_OK && moeq_context_threads(context) == 3);
    moeq_context_free(context);
    options.size = sizeof options + 8;
    CHECK_FAILS(moeq_context_create(&options, &context), MOEQ_UNSUPPORTED, "newer");
    options.size = 0;
    CHECK_FAILS(moeq_context_create(&options, &context), MOEQ_INVALID_ARGUMENT, "INIT");
    CHECK(context == NULL);

    moeq_experts* experts = NULL;
    moeq_checkpoint* model = NULL;
    CHECK_FAILS(moeq_context_create(NULL, NULL), MOEQ_INVALID_ARGUMENT, "out is null");
    CHECK_FAILS(moeq_experts_create(NULL, NULL, NULL, NULL, NULL, &experts), MOEQ_INVALID_ARGUMENT, "up is null");
    CHECK_FAILS(moeq_context_rebalance(NULL), MOEQ_INVALID_ARGUMENT, "vram_budget");
    CHECK_FAILS(moeq_checkpoint_open("no such model.gguf", &model), MOEQ_IO, "no such model.gguf");
    moeq_checkpoint_free(NULL);
}

static void test_ram_budget(const char* path) {
    moeq_context_options budget = MOEQ_CONTEXT_OPTIONS_INIT;
    budget.ram_budget = 1 << 20;
    moeq_context* context = NULL;
    moeq_checkpoint* model = NULL;
    moeq_layer* layer = NULL;
    moeq_experts* experts = NULL;
    CHECK_OK(moeq_context_create(&budget, &context));
    moeq_options options = MOEQ_OPTIONS_INIT;
    options.context = context;
    CHECK_OK(moeq_checkpoint_open(path, &model));
    CHECK_OK(moeq_checkpoint_layer(model, moeq_checkpoint_moe_layer(model, 0), &options, &layer));
    CHECK_OK(moeq_layer_experts(layer, &experts));

    const int64_t hidden = moeq_layer_shape(layer).cols;
    float* row = calloc(hidden, sizeof(float));
    const moeq_matrix in_place = {row, MOEQ_F32, 1, hidden, 0};
    for (int call = 0; call < 2; ++call)
        CHECK_OK(moeq_layer_run(layer, input(row, MOEQ_F32, hidden), NULL, in_place, NULL));
    moeq_cache_stats stats;
    CHECK_OK(moeq_experts_cache_stats(experts, &stats));
    CHECK(stats.budget == budget.ram_budget && stats.misses == 2 && stats.hits == 2 && stats.bytes_read > 0);
    free(row);
    moeq_experts_free(experts);
    moeq_layer_free(layer);
    moeq_checkpoint_free(model);
    moeq_context_free(context);
}

static void print_first_layer(const char* path) {
    moeq_checkpoint* model = NULL;
    moeq_layer* layer = NULL;
    test_ram_budget(path);
    CHECK_OK(moeq_checkpoint_open(path, &model));
    CHECK(moeq_checkpoint_moe_layer(model, 1000) == -1);
    CHECK_OK(moeq_checkpoint_layer(model, moeq_checkpoint_moe_layer(model, 0), NULL, &layer));
    printf("%s %d\n", moeq_checkpoint_architecture(model), moeq_layer_top_k(layer));
    moeq_checkpoint_free(model);

    const int64_t hidden = moeq_layer_shape(layer).cols;
    float* row = malloc(hidden * sizeof(float));
    for (int64_t i = 0; i < hidden; ++i) row[i] = 1;
    const moeq_matrix in_place = {row, MOEQ_F32, 1, hidden, 0};
    CHECK_OK(moeq_layer_run(layer, input(row, MOEQ_F32, hidden), NULL, in_place, NULL));
    for (int64_t i = 0; i < hidden; ++i) printf("%.9g\n", row[i]);
    int32_t ids[2];
    float weights[2];
    CHECK_OK(moeq_layer_route(layer, input(row, MOEQ_F32, hidden), NULL, output(ids, MOEQ_I32, 1),
                              output(weights, MOEQ_F32, 1), NULL));
    CHECK(ids[0] != ids[1] && weights[0] >= weights[1]);
    const float before = row[0];
    moeq_pending* pending = NULL;
    moeq_experts* experts = NULL;
    CHECK_OK(moeq_layer_submit(layer, input(row, MOEQ_F32, hidden), NULL, in_place, NULL, &pending));
    moeq_pending_free(pending);
    CHECK(row[0] != before && moeq_layer_experts(layer, &experts) == MOEQ_OK);
    moeq_experts_free(experts);
    free(row);
    moeq_layer_free(layer);
}

static void test_quantizers(void) {
    float values[64];
    float decoded[64];
    for (int i = 0; i < 64; ++i) values[i] = (float)(i % 4) / 2;
    moeq_weights* weights = NULL;
    moeq_weights* view = NULL;
    moeq_weights_desc desc = MOEQ_WEIGHTS_DESC_INIT;
    CHECK_OK(moeq_quantize(input(values, MOEQ_F32, 64), "mxfp4_hf", 1, NULL, &weights, &desc));
    CHECK(desc.data_bytes == 32 && desc.scale_count == 2 && desc.scale_type == MOEQ_SCALE_E8M0);
    CHECK_OK(moeq_weights_create(&desc, &view));
    CHECK_OK(moeq_weights_dequantize(view, decoded, 64));
    for (int i = 0; i < 64; ++i) CHECK(decoded[i] == values[i]);
    moeq_weights_free(view);
    moeq_weights_free(weights);
    CHECK_FAILS(moeq_quantize(input(values, MOEQ_F32, 64), "iq1_s", 1, NULL, &weights, NULL), MOEQ_UNSUPPORTED,
                "iq1_s");

    moeq_activations* activations = NULL;
    const void* codes = NULL;
    size_t bytes = 0;
    CHECK_OK(moeq_quantize_activations(input(values, MOEQ_F32, 64), MOEQ_PRECISION_INT8, NULL, &activations));
    CHECK_OK(moeq_activations_part(activations, MOEQ_PART_CODES, &codes, &bytes));
    CHECK(bytes == 64 && ((const int8_t*)codes)[3] == 127);
    CHECK_FAILS(moeq_activations_part(activations, 5, &codes, &bytes), MOEQ_INVALID_ARGUMENT, "part 5");
    moeq_activations_free(activations);
    CHECK(ENDS_WITH(moeq_quantize_options, block_cols));
}

static void test_attention(void) {
    /* Each cell is a row of kBank. With a query of zeros, those that are seen and the sink weigh the same. */
    const float query[] = {0, 0}, sink = 0;
    const int32_t cells[] = {2, -1, 3, 0};
    float y[2];
    const moeq_const_heads q = {query, "f32", 1, 1, 2, 0, 0}, cache = {kBank, "f32", 4, 1, 2, 0, 0};
    moeq_heads out = {y, "f32", 1, 1, 2, 0, 0};
    moeq_attention_config config = MOEQ_ATTENTION_CONFIG_INIT;
    moeq_visibility visible = MOEQ_VISIBILITY_INIT;
    config.sinks = &sink;
    config.sink_count = 1;
    visible.cells = cells;
    visible.cell_count = 4;
    moeq_attention* attention = NULL;
    CHECK_OK(moeq_attention_create(&config, NULL, &attention));
    CHECK_OK(moeq_attention_run(attention, q, cache, cache, out, &visible));
    CHECK(y[0] > 0.7499 && y[0] < 0.7501 && y[1] > 0.4999 && y[1] < 0.5001);
    CHECK_OK(moeq_attention_run(attention, q, cache, cache, out, NULL));
    CHECK(y[0] > 0.5999 && y[0] < 0.6001);
    out.format = NULL;
    CHECK(moeq_attention_run(attention, q, cache, cache, out, NULL) != MOEQ_OK);
    moeq_attention_free(attention);
    CHECK(ENDS_WITH(moeq_attention_config, sink_count) && ENDS_WITH(moeq_visibility, cell_count));
}

int main(int argc, char** argv) {
    test_library();
    test_experts();
    test_map_mask_submit_and_export();
    test_linear();
    test_attention();
    test_quantizers();
    test_errors_and_struct_sizes();
    if (argc > 1) print_first_layer(argv[1]);
    return 0;
}
