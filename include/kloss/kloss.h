/* The C API: link kloss::c. Members mean what their namesakes in the C++ headers do.
 *
 * Start each struct from its KLOSS_*_INIT value. That sets the defaults and `size`, by which the
 * library refuses a struct from the header of another version.
 *
 * Functions keep no pointer to a struct, and take NULL for one that would hold only defaults. */
#ifndef KLOSS_KLOSS_H
#define KLOSS_KLOSS_H

/* NOLINTBEGIN(modernize-*): this is C */
#include <stddef.h>
#include <stdint.h>

#include "kloss/version.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  KLOSS_SUCCESS = 0,
  KLOSS_INVALID_ARGUMENT = 1, /* of this call, or in the data of an earlier one on the device */
  KLOSS_FAILURE = 2           /* of an allocation, the device or a transport */
} kloss_status;

/* The KLOSS_VERSION of the library. */
int kloss_version(void);

/* Why this thread's latest call failed. Valid until its next failure. */
const char* kloss_last_error(void);

enum {
  KLOSS_ABSENT,
  KLOSS_FLOAT32,
  KLOSS_BFLOAT16,
  KLOSS_FLOAT16,
  KLOSS_FLOAT64,
  KLOSS_INT32,
  KLOSS_INT64,
  KLOSS_BOOL
};

/* Memory of the context's kind; all zeros is an absent argument. `stride` counts the elements from
 * one row of a matrix, or one element of a vector, to the next. 0 means packed. */
typedef struct {
  const void* data;
  int32_t type;
  int64_t stride;
} kloss_input;

typedef struct {
  void* data;
  int32_t type;
  int64_t stride;
} kloss_output;

/* A number on the host, or else values that are read when the kernels run, or else neither. */
typedef struct {
  const double* number;
  kloss_input array;
} kloss_factor;

/* Stored `values`, or a linear layer. */
typedef struct {
  size_t size;
  int64_t rows;
  int64_t width;
  kloss_input values; /* [rows, width] */
  int64_t features;
  kloss_input hidden; /* [rows, features] */
  kloss_input weight; /* [width, features] */
  kloss_input bias;   /* [width] */
  int32_t round_logits;
  int32_t probabilities; /* a teacher's `values` are probabilities */
  int32_t allow_tf32;
  kloss_output kept; /* [kept_rows, width rounded up to a multiple of 8] */
  int64_t kept_rows; /* 0 for all rows */
} kloss_source;

enum { KLOSS_SKIP_NEVER = -1, KLOSS_SKIP_WITHOUT_WAITING, KLOSS_SKIP_ALWAYS };

typedef struct {
  size_t size;
  int64_t ignore_index;
  kloss_input labels;
  const kloss_source* teacher;
  kloss_input mask;
  kloss_input row_weights;
  kloss_input class_weights;
  int64_t class_count;       /* the length of `class_weights` */
  int32_t skip_dropped_rows; /* a KLOSS_SKIP_ value */
  int64_t id_count;
  kloss_input ids;               /* [rows, id_count] */
  kloss_input teacher_log_probs; /* [rows, id_count] */
  int64_t among_count;
  kloss_input among; /* [rows, among_count] */
} kloss_targets;

typedef struct {
  float scale;
  float temperature;
  float softcap; /* 0 for none */
  kloss_input row_temperatures;
} kloss_transform;

enum {
  KLOSS_NO_DIVERGENCE,
  KLOSS_SOFT_CROSS_ENTROPY,
  KLOSS_FORWARD_KL,
  KLOSS_REVERSE_KL,
  KLOSS_JSD,
  KLOSS_TVD
};
enum { KLOSS_NO_REDUCTION, KLOSS_SUM, KLOSS_MEAN };
enum { KLOSS_TAIL_BUCKET, KLOSS_TAIL_DROP, KLOSS_TAIL_ZERO, KLOSS_TAIL_RENORMALIZE };

typedef struct {
  size_t size;
  float label_weight;
  float divergence_weight;
  double beta;
  kloss_transform transform;
  kloss_transform teacher_transform;
  int32_t reduction;
  int32_t divergence;
  float label_smoothing;
  float z_weight;
  float log_sum_exp_weight;
  float log_prob_weight;
  float entropy_weight;
  int64_t vocab_size; /* 0 for the width over all ranks */
  kloss_factor divisor;
  float distillation_temperature; /* 0 for none */
  int32_t tail;
  double tail_floor;
  /* Set this if the student has a transform, and the teacher is meant to have none. */
  int32_t teacher_transform_stated;
} kloss_objective;

/* Indices into the arrays of terms. */
enum {
  KLOSS_CROSS_ENTROPY,
  KLOSS_Z_LOSS,
  KLOSS_LOG_SUM_EXP,
  KLOSS_LOG_PROB,
  KLOSS_ENTROPY,
  KLOSS_DIVERGENCE,
  KLOSS_TERM_COUNT
};

typedef struct {
  size_t size;
  kloss_output loss;
  kloss_output rows[KLOSS_TERM_COUNT];
  kloss_output reduced[KLOSS_TERM_COUNT];
  kloss_output argmax;
  kloss_output count;
  kloss_output log_probs; /* [rows, id_count] */
  kloss_output mean_logit;
  kloss_output log_sum_squares;
  int64_t top_count;
  kloss_output top_ids;       /* [rows, top_count] */
  kloss_output top_log_probs; /* [rows, top_count] */
} kloss_outputs;

typedef struct {
  size_t size;
  kloss_factor loss; /* its array is a scalar, or [rows] with KLOSS_NO_REDUCTION */
  kloss_input rows[KLOSS_TERM_COUNT];
  kloss_input log_probs; /* [rows, id_count] */
} kloss_upstream;

typedef struct {
  kloss_output array;
  int32_t accumulate;
} kloss_destination;

/* Each has the shape of its namesake in the source. */
typedef struct {
  size_t size;
  kloss_destination values;
  kloss_destination hidden;
  kloss_destination weight;
  kloss_destination bias;
  int32_t partial_hidden;
} kloss_gradient;

enum { KLOSS_HOST, KLOSS_DEVICE };

typedef struct {
  size_t size;
  int32_t memory;
  int32_t portable_schedule;
  void* stream;            /* with KLOSS_DEVICE: the cudaStream_t, of the current device */
  size_t workspace_budget; /* 0 for the default */
  /* With one of the two communicators, the context is sharded. It borrows the handle. */
  const void* mpi_comm; /* the address of an MPI_Comm */
  void* nccl_comm;      /* an ncclComm_t */
  int64_t shard_start;
  int64_t shard_width;
  int32_t check_calls;
} kloss_context_options;

/* clang-format off */
#define KLOSS_SOURCE_INIT {.size = sizeof(kloss_source)}
#define KLOSS_TARGETS_INIT {.size = sizeof(kloss_targets), .ignore_index = -100}
#define KLOSS_OBJECTIVE_INIT                                                                  \
  {.size = sizeof(kloss_objective), .label_weight = 1, .divergence_weight = 1, .beta = 0.5,   \
   .transform = {1, 1, 0}, .teacher_transform = {1, 1, 0}, .reduction = KLOSS_MEAN,           \
   .tail_floor = 1e-8}
#define KLOSS_OUTPUTS_INIT {.size = sizeof(kloss_outputs)}
#define KLOSS_UPSTREAM_INIT {.size = sizeof(kloss_upstream)}
#define KLOSS_GRADIENT_INIT {.size = sizeof(kloss_gradient)}
#define KLOSS_CONTEXT_OPTIONS_INIT {.size = sizeof(kloss_context_options)}
/* clang-format on */

typedef struct kloss_context kloss_context;

/* Starts Kokkos, on the current device, unless it is running; then also stops it at exit. */
kloss_status kloss_context_create(const kloss_context_options* options, kloss_context** context);
/* Takes NULL too. */
void kloss_context_destroy(kloss_context* context);
/* Waits for the queued calls, and fails if one met bad data that no later call has reported. */
kloss_status kloss_context_check(kloss_context* context);
/* Lives as long as the context. */
const char* kloss_context_description(const kloss_context* context);

/* Sets `bytes` to the most workspace that any call within `calls(data)` would use. Those calls are
 * checked, but not run. Passes on a failure that `calls` returns. */
kloss_status kloss_workspace_bytes(kloss_context* context, kloss_status (*calls)(void*), void* data,
                                   size_t* bytes);
kloss_status kloss_use_workspace(kloss_context* context, void* memory, size_t bytes);

kloss_status kloss_forward_backward(kloss_context* context, const kloss_source* logits,
                                    const kloss_targets* targets, const kloss_objective* objective,
                                    const kloss_outputs* outputs, const kloss_gradient* gradient,
                                    const kloss_upstream* upstream);

enum { KLOSS_SAVED_WIDTH = 16 };

/* `saved` is NULL, or has room for KLOSS_SAVED_WIDTH + id_count floats per row, or with `among` for
 * KLOSS_SAVED_WIDTH + among_count + 1. */
kloss_status kloss_forward(kloss_context* context, const kloss_source* logits,
                           const kloss_targets* targets, const kloss_objective* objective,
                           const kloss_outputs* outputs, float* saved);

kloss_status kloss_backward(kloss_context* context, const kloss_source* logits,
                            const kloss_targets* targets, const kloss_objective* objective,
                            const float* saved, const kloss_upstream* upstream,
                            const kloss_gradient* gradient);

/* `factor` is a number or one float32. Unlike kloss::rescale, this has no factor for each row. */
kloss_status kloss_rescale(kloss_context* context, kloss_output gradient, int64_t rows,
                           int64_t columns, kloss_factor factor);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
