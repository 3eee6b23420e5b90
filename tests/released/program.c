/* Calls every function of the C API of release 0.1.0. The student's q is (1/4, 3/4), the teacher's
 * p is (1/2, 1/2), and the label is 1. */
#include <kloss/kloss.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                           \
  if (!(condition)) {                                                               \
    fprintf(stderr, "line %d: %s; %s\n", __LINE__, #condition, kloss_last_error()); \
    exit(1);                                                                        \
  }
#define NEAR(value, answer) EXPECT(fabs((value) - (answer)) < 1e-5)
#define IN(values) ((kloss_input){values, KLOSS_FLOAT32, 0})
#define OUT(values) ((kloss_output){values, KLOSS_FLOAT32, 0})

static kloss_context* context;
static const int64_t labels[] = {1, -100};
static const float even[] = {2, 2, 2, 2};

static void stored(void) {
  const float values[] = {0, logf(3), 5, 5};
  float loss;
  float terms[KLOSS_TERM_CAPACITY];
  float entropies[2];
  float result[4];
  int32_t argmax[2];
  int64_t count;
  const double three = 3;

  kloss_source logits = KLOSS_SOURCE_INIT;
  logits.rows = logits.width = 2;
  logits.values = IN(values);
  kloss_source teacher = logits;
  teacher.values = IN(even);
  teacher.probabilities = 1;
  kloss_targets targets = KLOSS_TARGETS_INIT;
  targets.labels = (kloss_input){labels, KLOSS_INT64, 0};
  targets.teacher = &teacher;
  targets.row_weights = targets.class_weights = IN(even);
  targets.class_count = 2;
  kloss_objective objective = KLOSS_OBJECTIVE_INIT;
  objective.divergence = KLOSS_FORWARD_KL;
  objective.divergence_weight = 4;
  objective.reduction = KLOSS_SUM;
  kloss_outputs outputs = KLOSS_OUTPUTS_INIT;
  outputs.loss = OUT(&loss);
  for (int term = 0; term <= KLOSS_DIVERGENCE; ++term) outputs.reduced[term] = OUT(terms + term);
  outputs.rows[KLOSS_ENTROPY] = OUT(entropies);
  outputs.argmax = (kloss_output){argmax, KLOSS_INT32, 0};
  outputs.count = (kloss_output){&count, KLOSS_INT64, 0};
  kloss_gradient gradient = KLOSS_GRADIENT_INIT;
  gradient.values.array = OUT(result);
  kloss_upstream upstream = KLOSS_UPSTREAM_INIT;
  upstream.loss.number = &three;

  EXPECT(!kloss_forward_backward(context, &logits, &targets, &objective, &outputs, &gradient,
                                 &upstream));
  NEAR(terms[KLOSS_CROSS_ENTROPY], 4 * log(4. / 3));
  NEAR(terms[KLOSS_Z_LOSS], 2 * log(4) * log(4));
  NEAR(terms[KLOSS_LOG_SUM_EXP], 2 * log(4));
  NEAR(terms[KLOSS_LOG_PROB], 2 * log(0.75));
  NEAR(terms[KLOSS_DIVERGENCE], log(4. / 3));
  NEAR(entropies[0], log(4) - 0.75 * log(3));
  NEAR(loss, 8 * log(4. / 3));
  EXPECT(argmax[0] == 1 && argmax[1] == -1 && count == 1 && result[2] == 0);
  NEAR(result[0], -3);
  EXPECT(!kloss_rescale(context, OUT(result), 2, 2, upstream.loss));
  NEAR(result[1], 9);

  objective.transform.softcap = -1;
  EXPECT(kloss_forward(context, &logits, &targets, &objective, NULL, NULL) ==
         KLOSS_INVALID_ARGUMENT);
  EXPECT(strstr(kloss_last_error(), "softcap"));
}

/* `results` takes the loss, and the gradients of hidden, weight and bias. */
static kloss_status linear(void* results) {
  float* const result = results;
  const float weight[] = {0, logf(3)};
  float saved[2 * KLOSS_SAVED_WIDTH];
  kloss_source logits = KLOSS_SOURCE_INIT;
  logits.rows = logits.width = 2;
  logits.features = 1;
  logits.hidden = logits.bias = IN(even);
  logits.weight = IN(weight);
  kloss_targets targets = KLOSS_TARGETS_INIT;
  targets.labels = (kloss_input){labels, KLOSS_INT64, 1};
  targets.skip_dropped_rows = 1;
  kloss_objective objective = KLOSS_OBJECTIVE_INIT;
  objective.transform = (kloss_transform){2, 4, 0};
  kloss_outputs outputs = KLOSS_OUTPUTS_INIT;
  outputs.loss = OUT(result);
  kloss_gradient gradient = KLOSS_GRADIENT_INIT;
  gradient.hidden.array = OUT(result + 1);
  gradient.weight.array = OUT(result + 3);
  gradient.bias = (kloss_destination){OUT(result + 5), 1};
  const kloss_status status =
      kloss_forward(context, &logits, &targets, &objective, &outputs, saved);
  if (status != KLOSS_SUCCESS) return status;
  return kloss_backward(context, &logits, &targets, &objective, saved, NULL, &gradient);
}

int main(void) {
  kloss_context_options options = KLOSS_CONTEXT_OPTIONS_INIT;
  options.memory = KLOSS_HOST;
  options.workspace_budget = 1 << 20;
  EXPECT(!kloss_context_create(&options, &context));
  EXPECT(strlen(kloss_context_description(context)) > 0);
  stored();

  float result[7] = {0, 0, 0, 0, 0, 1, 1};
  size_t bytes = 0;
  EXPECT(!kloss_workspace_bytes(context, linear, result, &bytes));
  void* const workspace = malloc(bytes);
  EXPECT(!kloss_use_workspace(context, workspace, bytes));
  EXPECT(!linear(result));
  EXPECT(!kloss_context_check(context));
  NEAR(result[0], log(4. / 3));
  NEAR(result[1], -log(3) / 8);
  NEAR(result[3], 0.25);
  NEAR(result[5], 1.125);
  kloss_context_destroy(context);
  free(workspace);
  return 0;
}
