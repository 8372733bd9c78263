#ifndef MOEQ_MOEQ_H
#define MOEQ_MOEQ_H

/* The C API. It mirrors the C++ headers, which document the nouns.
 *
 * - A function that can fail returns a status, and moeq_last_error() then says why.
 * - A struct that may grow starts with its own size. Begin with its MOEQ_..._INIT and set what you need: a program
 *   built against an older header then keeps working. A null pointer to options means the defaults.
 * - Each handle is freed by its own function, which accepts null. Handles keep alive what they were made from, so they
 *   may be freed in any order, and any number of threads may use one at once.
 */

#include <stddef.h>
#include <stdint.h>

#include "moeq/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, modernize-redundant-void-arg) */

/* Enumerations travel as int32_t, so that an unknown value is an error and not undefined behaviour. */
typedef int32_t moeq_status;
enum {
    MOEQ_OK = 0,
    MOEQ_INVALID_ARGUMENT = 1,
    MOEQ_BAD_FILE = 2,
    MOEQ_IO = 3,
    MOEQ_UNSUPPORTED = 4,
    MOEQ_OUT_OF_MEMORY = 5,
    MOEQ_INTERNAL = 6
};

typedef int32_t moeq_dtype;
enum { MOEQ_F32 = 0, MOEQ_F16 = 1, MOEQ_BF16 = 2, MOEQ_I32 = 3, MOEQ_I64 = 4 };

typedef int32_t moeq_precision;
enum {
    MOEQ_PRECISION_AUTO = 0,
    MOEQ_PRECISION_INT8 = 1,
    MOEQ_PRECISION_F32 = 2,
    MOEQ_PRECISION_BF16 = 3,
    MOEQ_PRECISION_F16 = 4,
    MOEQ_PRECISION_FP8 = 5,
    MOEQ_PRECISION_MXFP4 = 6,
    MOEQ_PRECISION_NVFP4 = 7
};

typedef int32_t moeq_kernel;
enum { MOEQ_KERNEL_AUTO = 0, MOEQ_KERNEL_MATVEC = 1, MOEQ_KERNEL_GEMM = 2 };

typedef int32_t moeq_scoring;
enum { MOEQ_SOFTMAX = 0, MOEQ_SIGMOID = 1, MOEQ_SQRT_SOFTPLUS = 2 };

typedef int32_t moeq_group_scoring;
enum { MOEQ_GROUP_TOP2_SUM = 0, MOEQ_GROUP_MAX = 1 };

typedef int32_t moeq_activation_kind;
enum { MOEQ_SILU = 0, MOEQ_GELU = 1, MOEQ_GELU_TANH = 2, MOEQ_RELU = 3, MOEQ_RELU2 = 4, MOEQ_SITU = 5 };

typedef int32_t moeq_scale_type;
enum { MOEQ_SCALE_F32 = 0, MOEQ_SCALE_F16 = 1, MOEQ_SCALE_BF16 = 2, MOEQ_SCALE_E8M0 = 3, MOEQ_SCALE_E4M3 = 4 };

typedef int32_t moeq_layout;
enum { MOEQ_LAYOUT_ROWS = 0, MOEQ_LAYOUT_COLUMNS = 1, MOEQ_LAYOUT_AWQ = 2 };

typedef struct moeq_context moeq_context;
typedef struct moeq_weights moeq_weights;
typedef struct moeq_activations moeq_activations;
typedef struct moeq_router moeq_router;
typedef struct moeq_experts moeq_experts;
typedef struct moeq_linear moeq_linear;
typedef struct moeq_linear_group moeq_linear_group;
typedef struct moeq_attention moeq_attention;
typedef struct moeq_checkpoint moeq_checkpoint;
typedef struct moeq_layer moeq_layer;
typedef struct moeq_pending moeq_pending;

/* Row-major. A stride, in elements, of 0 means cols. */
typedef struct moeq_matrix {
    void* data;
    moeq_dtype dtype;
    int64_t rows, cols, stride;
} moeq_matrix;

typedef struct moeq_const_matrix {
    const void* data;
    moeq_dtype dtype;
    int64_t rows, cols, stride;
} moeq_const_matrix;

typedef struct moeq_shape {
    int64_t experts, rows, cols;
} moeq_shape;

/* ---- The library ---- */

MOEQ_API const char* moeq_version(void);
/* The message of this thread's last failure, valid until its next. */
MOEQ_API const char* moeq_last_error(void);
/* Names by index, and null past the last. Paths come best first. */
MOEQ_API const char* moeq_format_name(size_t index);
MOEQ_API const char* moeq_isa_name(size_t index);
MOEQ_API const char* moeq_device_name(size_t index);
/* The format with this ggml_type number, or null. */
MOEQ_API const char* moeq_format_from_gguf_type(int32_t type);
MOEQ_API moeq_status moeq_format_row_bytes(const char* format, int64_t cols, int64_t* bytes);
/* 1 or 0. A null device is the CPU. */
MOEQ_API int32_t moeq_supports(const char* format, const char* device);

/* ---- Contexts ---- */

typedef struct moeq_context_options {
    size_t size;
    int32_t threads;    /* 0: the physical cores allowed */
    int32_t partitions; /* 0: one for each NUMA node */
    const char* device; /* "cpu" or null, "cuda", "cuda:N", "metal" */
    const char* isa;    /* null: MOEQ_ISA, or the best */
    /* Null for OpenMP. Otherwise it calls work(job, i) once for each i below workers, and returns when all have. */
    void (*executor)(void* executor_data, int workers, void (*work)(void* job, int worker), void* job);
    void* executor_data;
    /* On a GPU, unless null: the bytes that the routed experts of all layers may take there. Others run on the CPU. */
    const int64_t* vram_budget;
    int64_t stream_tokens; /* with a budget, an expert with this many tokens is copied to the GPU; 0: measured */
    /* On the CPU, unless 0: a checkpoint streams the routed experts of all layers through this many bytes. */
    int64_t ram_budget;
} moeq_context_options;
#define MOEQ_CONTEXT_OPTIONS_INIT {sizeof(moeq_context_options), 0, 0, NULL, NULL, NULL, NULL, NULL, 0, 0}

MOEQ_API moeq_status moeq_context_create(const moeq_context_options* options, moeq_context** out);
MOEQ_API void moeq_context_free(moeq_context* context);
MOEQ_API int32_t moeq_context_threads(const moeq_context* context);
MOEQ_API int32_t moeq_context_partitions(const moeq_context* context);
MOEQ_API const char* moeq_context_isa(const moeq_context* context);
/* 1 if a GPU has skipped an id outside the range since this was last asked. It sees the calls that are done. */
MOEQ_API int32_t moeq_context_take_bad_id_flag(const moeq_context* context);

/* With a budget. The arrays have a number for each expert of each layer, in the order that the layers were built. */
MOEQ_API moeq_status moeq_context_routing_counts(const moeq_context* context, int64_t* counts, size_t count);
MOEQ_API moeq_status moeq_context_set_routing_counts(const moeq_context* context, const int64_t* counts, size_t count);
/* 1 for the experts that are on the GPU. */
MOEQ_API moeq_status moeq_context_resident_experts(const moeq_context* context, int64_t* resident, size_t count);
/* Moves the most used experts to the GPU. */
MOEQ_API moeq_status moeq_context_rebalance(const moeq_context* context);

/* ---- Weights ---- */

typedef struct moeq_weights_desc {
    size_t size;
    const char* format;
    moeq_shape shape;
    const void* data;
    size_t data_bytes; /* of data, or of each of expert_data */
    int64_t expert_stride;
    const void* const* expert_data;
    const void* scales; /* of scale_type, with no gaps */
    size_t scale_count;
    int64_t block_rows, block_cols;
    const uint8_t* zero_points;
    size_t zero_point_count;
    const int32_t* group_index;
    size_t group_index_count;
    moeq_scale_type scale_type;
    moeq_layout layout;
    int64_t row_stride, col_stride;
    const float* expert_scales; /* null, or one for each expert */
    const float* input_scales;
    size_t input_scale_count;
    const void* biases; /* null, or like scales */
    int64_t hadamard_block;
} moeq_weights_desc;
#define MOEQ_WEIGHTS_DESC_INIT  \
    {sizeof(moeq_weights_desc), \
     NULL,                      \
     {1, 0, 0},                 \
     NULL,                      \
     0,                         \
     0,                         \
     NULL,                      \
     NULL,                      \
     0,                         \
     0,                         \
     0,                         \
     NULL,                      \
     0,                         \
     NULL,                      \
     0,                         \
     0,                         \
     0,                         \
     0,                         \
     0,                         \
     NULL,                      \
     NULL,                      \
     0,                         \
     NULL,                      \
     0}

/* A view: the caller's memory must outlive it, and any operator made from it without repacking. */
MOEQ_API moeq_status moeq_weights_create(const moeq_weights_desc* desc, moeq_weights** out);
/* Packed weights, which need no source and which operators share. A null context is the process's own. */
MOEQ_API moeq_status moeq_weights_pack(const moeq_weights* weights, const moeq_context* context, moeq_weights** out);
/* The same, but IQ1, IQ2 and IQ3 take 22 to 55% more memory where the context's CPU is then much faster. */
MOEQ_API moeq_status moeq_weights_pack_widened(const moeq_weights* weights, const moeq_context* context,
                                               moeq_weights** out);
MOEQ_API void moeq_weights_free(moeq_weights* weights);
MOEQ_API const char* moeq_weights_format(const moeq_weights* weights);
MOEQ_API moeq_shape moeq_weights_shape(const moeq_weights* weights);
/* Of a view in one buffer. The pointers last as long as it does. */
MOEQ_API moeq_status moeq_weights_describe(const moeq_weights* weights, moeq_weights_desc* desc);
/* Of a view. out: [experts, rows, cols]. */
MOEQ_API moeq_status moeq_weights_dequantize(const moeq_weights* weights, float* out, size_t count);
/* Of packed weights: one expert's original bytes. */
MOEQ_API moeq_status moeq_weights_unpack(const moeq_weights* weights, int64_t expert, void* out, size_t bytes);
/* For weights that are packed on a GPU: decodes one expert there. */
MOEQ_API moeq_status moeq_weights_dequantize_expert(const moeq_weights* weights, int64_t expert, moeq_matrix out,
                                                    void* stream);

/* ---- Quantizers ---- */

typedef struct moeq_quantize_options {
    size_t size;
    const moeq_context* context; /* null: the process's own */
    const float* importance;
    size_t importance_count;
    int64_t block_rows, block_cols;
} moeq_quantize_options;
#define MOEQ_QUANTIZE_OPTIONS_INIT {sizeof(moeq_quantize_options), NULL, NULL, 0, 0, 0}

/* values: [experts * rows, cols]. The result owns its bytes. If `desc` is not null it is filled in, with pointers that
 * last as long as the result. */
MOEQ_API moeq_status moeq_quantize(moeq_const_matrix values, const char* format, int64_t experts,
                                   const moeq_quantize_options* options, moeq_weights** out, moeq_weights_desc* desc);

typedef int32_t moeq_activation_part;
enum { MOEQ_PART_CODES = 0, MOEQ_PART_SCALES = 1, MOEQ_PART_SUMS = 2, MOEQ_PART_ROW_SCALES = 3, MOEQ_PART_VALUES = 4 };

MOEQ_API moeq_status moeq_quantize_activations(moeq_const_matrix x, moeq_precision precision,
                                               const moeq_context* context, moeq_activations** out);
/* One of the arrays, which lasts as long as the handle. It has 0 bytes if the precision lacks it. */
MOEQ_API moeq_status moeq_activations_part(const moeq_activations* activations, moeq_activation_part part,
                                           const void** data, size_t* bytes);
MOEQ_API void moeq_activations_free(moeq_activations* activations);

/* ---- Operators ----
 *
 * An explain function writes at most `capacity` bytes, null included, and returns the length of the whole text. */

typedef struct moeq_options {
    size_t size;
    const moeq_context* context; /* null: the process's own */
    moeq_precision precision;
    moeq_kernel kernel;
    int32_t batch_invariant;
    int32_t repack;
} moeq_options;
#define MOEQ_OPTIONS_INIT {sizeof(moeq_options), NULL, MOEQ_PRECISION_AUTO, MOEQ_KERNEL_AUTO, 0, 1}

typedef struct moeq_call_options {
    size_t size;
    void* stream;
    const uint8_t* mask; /* for experts and layers: null, or not 0 for each expert that lives elsewhere */
    size_t mask_count;
} moeq_call_options;
#define MOEQ_CALL_OPTIONS_INIT {sizeof(moeq_call_options), NULL, NULL, 0}

/* A submitted call. Its matrices must be left alone until it is done. Freeing it waits too. */
MOEQ_API moeq_status moeq_pending_wait(const moeq_pending* pending);
MOEQ_API int32_t moeq_pending_ready(const moeq_pending* pending);
MOEQ_API void moeq_pending_free(moeq_pending* pending);

typedef struct moeq_router_config {
    size_t size;
    int32_t top_k;
    moeq_scoring scoring;
    int32_t normalize;
    int32_t groups, top_groups;
    moeq_group_scoring group_scoring;
    double scale;
    const float* bias;
    size_t bias_count;
} moeq_router_config;
#define MOEQ_ROUTER_CONFIG_INIT {sizeof(moeq_router_config), 0, MOEQ_SOFTMAX, 1, 1, 1, MOEQ_GROUP_TOP2_SUM, 1, NULL, 0}

MOEQ_API moeq_status moeq_router_create(const moeq_router_config* config, const moeq_options* options,
                                        moeq_router** out);
MOEQ_API void moeq_router_free(moeq_router* router);
MOEQ_API moeq_status moeq_router_run(const moeq_router* router, moeq_const_matrix logits, moeq_matrix ids,
                                     moeq_matrix weights, const moeq_call_options* call);

typedef struct moeq_experts_config {
    size_t size;
    moeq_activation_kind activation;
    float alpha;
    float gate_limit, up_limit, output_limit; /* 0: no limit */
    float up_offset;
    const float *gate_bias, *up_bias, *down_bias; /* null, or [experts, rows] of the projection */
    int64_t weight_before_expert;
    const int32_t* expert_map; /* null, or the expert of the weights that each id means */
    size_t expert_map_count;
} moeq_experts_config;
#define MOEQ_EXPERTS_CONFIG_INIT {sizeof(moeq_experts_config), MOEQ_SILU, 1, 0, 0, 0, 0, NULL, NULL, NULL, 0, NULL, 0}

/* The gate may be null. */
MOEQ_API moeq_status moeq_experts_create(const moeq_weights* gate, const moeq_weights* up, const moeq_weights* down,
                                         const moeq_experts_config* config, const moeq_options* options,
                                         moeq_experts** out);
MOEQ_API void moeq_experts_free(moeq_experts* experts);
MOEQ_API moeq_status moeq_experts_run(const moeq_experts* experts, moeq_const_matrix x, moeq_const_matrix ids,
                                      moeq_const_matrix weights, moeq_matrix y, const moeq_call_options* call);
MOEQ_API moeq_status moeq_experts_submit(const moeq_experts* experts, moeq_const_matrix x, moeq_const_matrix ids,
                                         moeq_const_matrix weights, moeq_matrix y, const moeq_call_options* call,
                                         moeq_pending** out);
MOEQ_API size_t moeq_experts_explain(const moeq_experts* experts, int64_t tokens, char* text, size_t capacity);

/* Of the cache that experts stream through, for all its layers. All are 0 if the experts are in memory. */
typedef struct moeq_cache_stats {
    int64_t budget;
    int64_t streamed_bytes; /* of all the experts that go through it */
    int64_t held_bytes;
    int64_t hits; /* each expert of each call is one or the other */
    int64_t misses;
    int64_t bytes_read;
} moeq_cache_stats;
MOEQ_API moeq_status moeq_experts_cache_stats(const moeq_experts* experts, moeq_cache_stats* out);

typedef struct moeq_buffer {
    void* data;
    size_t bytes;
} moeq_buffer;

/* One part of an exported expert. */
typedef struct moeq_export_part {
    size_t size;
    int64_t first, end; /* along the intermediate size; 0 and 0 in every part for equal parts */
    /* Each has exactly the right bytes, or none for new memory. Gate rows come before up rows. */
    moeq_buffer gate_up, down, gate_up_scales, down_scales, gate_up_zero_points, down_zero_points;
    /* Null, or room for gate, up and down: views of what was written, which own the new memory. */
    moeq_weights** weights;
} moeq_export_part;
#define MOEQ_EXPORT_PART_INIT \
    {sizeof(moeq_export_part), 0, 0, {NULL, 0}, {NULL, 0}, {NULL, 0}, {NULL, 0}, {NULL, 0}, {NULL, 0}, NULL}

MOEQ_API moeq_status moeq_experts_export(const moeq_experts* experts, int64_t id, const moeq_export_part* const* parts,
                                         size_t count);

MOEQ_API moeq_status moeq_linear_create(const moeq_weights* weights, const moeq_options* options, moeq_linear** out);
MOEQ_API void moeq_linear_free(moeq_linear* linear);
MOEQ_API moeq_status moeq_linear_run(const moeq_linear* linear, moeq_const_matrix x, moeq_matrix y,
                                     const moeq_call_options* call);
MOEQ_API moeq_status moeq_linear_run_indexed(const moeq_linear* linear, moeq_const_matrix x, moeq_const_matrix ids,
                                             moeq_matrix y, const moeq_call_options* call);
MOEQ_API size_t moeq_linear_explain(const moeq_linear* linear, int64_t tokens, char* text, size_t capacity);

MOEQ_API moeq_status moeq_linear_group_create(const moeq_weights* const* weights, size_t count,
                                              const moeq_options* options, moeq_linear_group** out);
MOEQ_API void moeq_linear_group_free(moeq_linear_group* group);
MOEQ_API moeq_status moeq_linear_group_run(const moeq_linear_group* group, moeq_const_matrix x, const moeq_matrix* y,
                                           size_t count, const moeq_call_options* call);
MOEQ_API size_t moeq_linear_group_explain(const moeq_linear_group* group, int64_t tokens, char* text, size_t capacity);

/* ---- Attention ---- */

/* [count, heads, size]. The format is "f32", "f16" or "bf16", and for a cache may be "q8_0" or "q4_0". Strides are in
 * bytes, to the next token or cell and to the next head, and 0 if there are no gaps. */
typedef struct moeq_const_heads {
    const void* data;
    const char* format;
    int64_t count, heads, size, stride, head_stride;
} moeq_const_heads;

typedef struct moeq_heads {
    void* data;
    const char* format;
    int64_t count, heads, size, stride, head_stride;
} moeq_heads;

typedef struct moeq_attention_config {
    size_t size;
    double scale;       /* 0: 1 / sqrt(the size of a key) */
    float soft_cap;     /* unless 0, a score s becomes soft_cap * tanh(s / soft_cap) */
    float alibi;        /* the largest bias, or 0; slopes multiply the mask or, with none, the negative distance */
    const float* sinks; /* null, or for each query head the score of one more cell, whose value is zero */
    size_t sink_count;
} moeq_attention_config;
#define MOEQ_ATTENTION_CONFIG_INIT {sizeof(moeq_attention_config), 0, 0, 0, NULL, 0}

typedef struct moeq_visibility {
    size_t size;
    moeq_const_matrix mask; /* all zeros for none, or [tokens, cells], added to the scores; -infinity hides a cell */
    int32_t causal;         /* also hides the cells after each token; the last token stands at the last cell */
    const int32_t* cells;   /* null, or where each cell is in the cache; -1 hides it */
    size_t cell_count;
} moeq_visibility;
#define MOEQ_VISIBILITY_INIT {sizeof(moeq_visibility), {NULL, MOEQ_F32, 0, 0, 0}, 0, NULL, 0}

MOEQ_API moeq_status moeq_attention_create(const moeq_attention_config* config, const moeq_options* options,
                                           moeq_attention** out);
MOEQ_API void moeq_attention_free(moeq_attention* attention);
/* q: [tokens, heads, d]. k: [cells, kv_heads, d]. v: [cells, kv_heads, dv]. y: [tokens, heads, dv]. */
MOEQ_API moeq_status moeq_attention_run(const moeq_attention* attention, moeq_const_heads q, moeq_const_heads k,
                                        moeq_const_heads v, moeq_heads y, const moeq_visibility* visible);

/* ---- Checkpoints ---- */

MOEQ_API moeq_status moeq_checkpoint_open(const char* path, moeq_checkpoint** out);
MOEQ_API void moeq_checkpoint_free(moeq_checkpoint* checkpoint);
/* Valid as long as the checkpoint. */
MOEQ_API const char* moeq_checkpoint_architecture(const moeq_checkpoint* checkpoint);
/* The number of the index-th MoE layer, and -1 past the last. */
MOEQ_API int32_t moeq_checkpoint_moe_layer(const moeq_checkpoint* checkpoint, size_t index);
MOEQ_API moeq_status moeq_checkpoint_layer(const moeq_checkpoint* checkpoint, int32_t number,
                                           const moeq_options* options, moeq_layer** out);

MOEQ_API void moeq_layer_free(moeq_layer* layer);
/* Experts, intermediate size, hidden size. */
MOEQ_API moeq_shape moeq_layer_shape(const moeq_layer* layer);
MOEQ_API int32_t moeq_layer_top_k(const moeq_layer* layer);
/* The number of token ids if the layer routes by them, and otherwise 0. */
MOEQ_API int64_t moeq_layer_vocabulary(const moeq_layer* layer);
/* The routed experts, as a new handle. */
MOEQ_API moeq_status moeq_layer_experts(const moeq_layer* layer, moeq_experts** out);
/* In these, token_ids may be null if that is 0. */
MOEQ_API moeq_status moeq_layer_run(const moeq_layer* layer, moeq_const_matrix x, const moeq_const_matrix* token_ids,
                                    moeq_matrix y, const moeq_call_options* call);
MOEQ_API moeq_status moeq_layer_submit(const moeq_layer* layer, moeq_const_matrix x, const moeq_const_matrix* token_ids,
                                       moeq_matrix y, const moeq_call_options* call, moeq_pending** out);
MOEQ_API moeq_status moeq_layer_route(const moeq_layer* layer, moeq_const_matrix x, const moeq_const_matrix* token_ids,
                                      moeq_matrix ids, moeq_matrix weights, const moeq_call_options* call);
MOEQ_API size_t moeq_layer_explain(const moeq_layer* layer, int64_t tokens, char* text, size_t capacity);

/* NOLINTEND(modernize-use-using, modernize-redundant-void-arg) */

#ifdef __cplusplus
}
#endif

#endif
