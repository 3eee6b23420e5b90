/* Smoothed cross-entropy and its gradient from plain C, on host memory. */
#include <kloss/kloss.h>
#include <stdio.h>

static int is_near(float value, float answer) {
  return value > answer - 1e-6F && value < answer + 1e-6F;
}

int main(void) {
  /* docs: begin */
  float values[2][4] = {{0, 1, 2, 3}, {5, 5, 5, 5}};
  const int64_t labels[2] = {3, -100};
  float loss = 0;

  kloss_source logits = KLOSS_SOURCE_INIT;
  logits.rows = 2;
  logits.width = 4;
  logits.values = (kloss_input){values, KLOSS_FLOAT32, 4};
  kloss_targets targets = KLOSS_TARGETS_INIT;
  targets.labels = (kloss_input){labels, KLOSS_INT64, 1};
  kloss_objective objective = KLOSS_OBJECTIVE_INIT;
  objective.label_smoothing = 0.1F;
  kloss_outputs outputs = KLOSS_OUTPUTS_INIT;
  outputs.loss = (kloss_output){&loss, KLOSS_FLOAT32, 0};
  kloss_gradient gradient = KLOSS_GRADIENT_INIT;
  gradient.values.array = (kloss_output){values, KLOSS_FLOAT32, 4}; /* in place */

  kloss_context* context = NULL;
  if (kloss_context_create(NULL, &context) != KLOSS_SUCCESS ||
      kloss_forward_backward(context, &logits, &targets, &objective, &outputs, &gradient, NULL) !=
          KLOSS_SUCCESS) {
    fprintf(stderr, "%s\n", kloss_last_error());
    return 1;
  }
  printf("%s: loss %f\n", kloss_context_description(context), loss);
  kloss_context_destroy(context);
  /* docs: end */
  return is_near(loss, 0.5901897F) && is_near(values[0][3], -0.2810857F) && values[1][0] == 0 ? 0
                                                                                              : 1;
}
