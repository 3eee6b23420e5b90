/* The C ABI of release 0.1.0 on a 64-bit machine: sizes, offsets and constants. */
#include <kloss/kloss.h>

#define FIXED(type, bytes) _Static_assert(sizeof(type) == (bytes), #type)
#define GROWS(type, bytes) _Static_assert(sizeof(type) >= (bytes), #type)
#define MEMBER(type, member, offset, bytes) \
  _Static_assert(offsetof(type, member) == (offset) && sizeof((type*)0)->member == (bytes), #member)
#define NUMBER(name, value) _Static_assert((name) == (value), #name)

FIXED(kloss_input, 24);
MEMBER(kloss_input, data, 0, 8);
MEMBER(kloss_input, type, 8, 4);
MEMBER(kloss_input, stride, 16, 8);

FIXED(kloss_output, 24);
MEMBER(kloss_output, data, 0, 8);
MEMBER(kloss_output, type, 8, 4);
MEMBER(kloss_output, stride, 16, 8);

FIXED(kloss_factor, 32);
MEMBER(kloss_factor, number, 0, 8);
MEMBER(kloss_factor, array, 8, 24);

GROWS(kloss_source, 136);
MEMBER(kloss_source, size, 0, 8);
MEMBER(kloss_source, rows, 8, 8);
MEMBER(kloss_source, width, 16, 8);
MEMBER(kloss_source, values, 24, 24);
MEMBER(kloss_source, features, 48, 8);
MEMBER(kloss_source, hidden, 56, 24);
MEMBER(kloss_source, weight, 80, 24);
MEMBER(kloss_source, bias, 104, 24);
MEMBER(kloss_source, round_logits, 128, 4);
MEMBER(kloss_source, probabilities, 132, 4);

GROWS(kloss_targets, 136);
MEMBER(kloss_targets, size, 0, 8);
MEMBER(kloss_targets, ignore_index, 8, 8);
MEMBER(kloss_targets, labels, 16, 24);
MEMBER(kloss_targets, teacher, 40, 8);
MEMBER(kloss_targets, mask, 48, 24);
MEMBER(kloss_targets, row_weights, 72, 24);
MEMBER(kloss_targets, class_weights, 96, 24);
MEMBER(kloss_targets, class_count, 120, 8);
MEMBER(kloss_targets, skip_dropped_rows, 128, 8);

FIXED(kloss_transform, 12);
MEMBER(kloss_transform, scale, 0, 4);
MEMBER(kloss_transform, temperature, 4, 4);
MEMBER(kloss_transform, softcap, 8, 4);

GROWS(kloss_objective, 120);
MEMBER(kloss_objective, size, 0, 8);
MEMBER(kloss_objective, label_weight, 8, 4);
MEMBER(kloss_objective, divergence_weight, 12, 4);
MEMBER(kloss_objective, beta, 16, 4);
MEMBER(kloss_objective, divergence_temperature, 20, 4);
MEMBER(kloss_objective, transform, 24, 12);
MEMBER(kloss_objective, teacher_transform, 36, 12);
MEMBER(kloss_objective, reduction, 48, 4);
MEMBER(kloss_objective, divergence, 52, 4);
MEMBER(kloss_objective, label_smoothing, 56, 4);
MEMBER(kloss_objective, z_weight, 60, 4);
MEMBER(kloss_objective, log_sum_exp_weight, 64, 4);
MEMBER(kloss_objective, log_prob_weight, 68, 4);
MEMBER(kloss_objective, entropy_weight, 72, 4);
MEMBER(kloss_objective, vocab_size, 80, 8);
MEMBER(kloss_objective, divisor, 88, 32);

GROWS(kloss_outputs, 656);
MEMBER(kloss_outputs, size, 0, 8);
MEMBER(kloss_outputs, loss, 8, 24);
MEMBER(kloss_outputs, rows, 32, 288);
MEMBER(kloss_outputs, reduced, 320, 288);
MEMBER(kloss_outputs, argmax, 608, 24);
MEMBER(kloss_outputs, count, 632, 24);

GROWS(kloss_upstream, 328);
MEMBER(kloss_upstream, size, 0, 8);
MEMBER(kloss_upstream, loss, 8, 32);
MEMBER(kloss_upstream, rows, 40, 288);

FIXED(kloss_destination, 32);
MEMBER(kloss_destination, array, 0, 24);
MEMBER(kloss_destination, accumulate, 24, 8);

GROWS(kloss_gradient, 144);
MEMBER(kloss_gradient, size, 0, 8);
MEMBER(kloss_gradient, values, 8, 32);
MEMBER(kloss_gradient, hidden, 40, 32);
MEMBER(kloss_gradient, weight, 72, 32);
MEMBER(kloss_gradient, bias, 104, 32);
MEMBER(kloss_gradient, partial_hidden, 136, 8);

GROWS(kloss_context_options, 72);
MEMBER(kloss_context_options, size, 0, 8);
MEMBER(kloss_context_options, memory, 8, 4);
MEMBER(kloss_context_options, portable_schedule, 12, 4);
MEMBER(kloss_context_options, stream, 16, 8);
MEMBER(kloss_context_options, workspace_budget, 24, 8);
MEMBER(kloss_context_options, mpi_comm, 32, 8);
MEMBER(kloss_context_options, nccl_comm, 40, 8);
MEMBER(kloss_context_options, shard_start, 48, 8);
MEMBER(kloss_context_options, shard_width, 56, 8);
MEMBER(kloss_context_options, check_calls, 64, 8);

NUMBER(KLOSS_SUCCESS, 0);
NUMBER(KLOSS_INVALID_ARGUMENT, 1);
NUMBER(KLOSS_FAILURE, 2);
NUMBER(KLOSS_ABSENT, 0);
NUMBER(KLOSS_FLOAT32, 1);
NUMBER(KLOSS_BFLOAT16, 2);
NUMBER(KLOSS_FLOAT16, 3);
NUMBER(KLOSS_FLOAT64, 4);
NUMBER(KLOSS_INT32, 5);
NUMBER(KLOSS_INT64, 6);
NUMBER(KLOSS_BOOL, 7);
NUMBER(KLOSS_NO_DIVERGENCE, 0);
NUMBER(KLOSS_SOFT_CROSS_ENTROPY, 1);
NUMBER(KLOSS_FORWARD_KL, 2);
NUMBER(KLOSS_REVERSE_KL, 3);
NUMBER(KLOSS_JSD, 4);
NUMBER(KLOSS_NO_REDUCTION, 0);
NUMBER(KLOSS_SUM, 1);
NUMBER(KLOSS_MEAN, 2);
NUMBER(KLOSS_CROSS_ENTROPY, 0);
NUMBER(KLOSS_Z_LOSS, 1);
NUMBER(KLOSS_LOG_SUM_EXP, 2);
NUMBER(KLOSS_LOG_PROB, 3);
NUMBER(KLOSS_ENTROPY, 4);
NUMBER(KLOSS_DIVERGENCE, 5);
NUMBER(KLOSS_TERM_CAPACITY, 12);
NUMBER(KLOSS_HOST, 0);
NUMBER(KLOSS_DEVICE, 1);
NUMBER(KLOSS_SAVED_WIDTH, 16);
