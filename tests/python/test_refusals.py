import re

import kloss
import pytest
import torch
from kloss.compat import liger, megatron, transformer_engine

X = torch.zeros(2, 3, 5)
Y = torch.zeros(2, 3, dtype=torch.int64)
HEAD = kloss.Linear(X, torch.zeros(7, 5))
TRAINED = torch.ones(2, 3, requires_grad=True)


def adding(buffer=None, trained=True):
    weight = torch.zeros(7, 5, requires_grad=trained)
    buffer = weight.detach() if buffer is None else buffer
    return kloss.cross_entropy(kloss.Linear(X, weight, weight_grad=buffer), Y)


REFUSALS = {
    "logits is float64": lambda: kloss.cross_entropy(X.double(), Y),
    "logits is torch.complex64": lambda: kloss.cross_entropy(X.cfloat(), Y),
    "logits is a list": lambda: kloss.cross_entropy([1.0], Y),
    "logits is a scalar": lambda: kloss.cross_entropy(X[0, 0, 0], Y[0, 0]),
    "logits is sparse": lambda: kloss.cross_entropy(X.to_sparse(), Y),
    "labels is on meta": lambda: kloss.cross_entropy(X, Y.to("meta")),
    "labels is bool": lambda: kloss.cross_entropy(X, Y.bool()),
    "labels has the leading shape (3, 2)": lambda: kloss.cross_entropy(X, Y.T),
    "labels is float32": lambda: kloss.cross_entropy(X, Y.float()),
    "holds 5 in row 0": lambda: kloss.cross_entropy(X, Y + 5),
    "reduction is 'avg'": lambda: kloss.cross_entropy(X, Y, reduction="avg"),
    "label_smoothing is 2": lambda: kloss.cross_entropy(X, Y, label_smoothing=2),
    "softcap is 0": lambda: kloss.cross_entropy(X, Y, softcap=0),
    "softcap is 1e+39": lambda: kloss.cross_entropy(X, Y, softcap=1e39),
    "temperature is 1e-50": lambda: kloss.cross_entropy(X, Y, temperature=1e-50),
    "z_loss is 1e+39; it must be finite as": lambda: kloss.cross_entropy(X, Y, z_loss=1e39),
    "beta is -1e-50": lambda: kloss.divergence(X, X, "jsd", beta=-1e-50),
    "ignore_index does not fit": lambda: kloss.cross_entropy(X, Y, ignore_index=1 << 63),
    "vocab_size is 0": lambda: kloss.cross_entropy(X, Y, vocab_size=0),
    "keyword argument 'smoothing'": lambda: kloss.cross_entropy(X, Y, smoothing=0.1),
    "row_weights requires a gradient": lambda: kloss.cross_entropy(X, Y, row_weights=TRAINED),
    "temperature requires a gradient": lambda: kloss.cross_entropy(X, Y, temperature=TRAINED[0, 0]),
    "kloss: temperature requires": lambda: kloss.cross_entropy(X, Y, temperature=TRAINED),
    "kloss: temperature holds 0 in row 0": lambda: kloss.cross_entropy(X, Y, temperature=Y),
    "temperature has the leading shape (3,)": lambda: kloss.cross_entropy(X, Y, temperature=Y[0]),
    "teacher_transform.temperature holds inf in row 0": lambda: kloss.divergence(
        X, X, "jsd", teacher_transform=kloss.Transform(temperature=1 / Y)
    ),
    "ignore_index is None": lambda: kloss.cross_entropy(X, Y, ignore_index=None),
    "vocab_size is 5.0; it must be an integer": lambda: kloss.cross_entropy(X, Y, vocab_size=5.0),
    "label_smoothing is 'a'": lambda: kloss.cross_entropy(X, Y, label_smoothing="a"),
    "scale has 6 elements": lambda: kloss.cross_entropy(X, Y, scale=Y),
    "teacher_transform.scale is 0": lambda: kloss.divergence(
        X, X, "jsd", teacher_transform=kloss.Transform(0)
    ),
    "divisor needs reduction 'sum' or 'mean'": lambda: kloss.cross_entropy(
        X, Y, divisor=2, reduction="none"
    ),
    "the term 'log_prob' needs labels": lambda: kloss.objective(X, rows=["log_prob"]),
    "distillation_temperature needs a divergence": lambda: kloss.objective(
        X, Y, distillation_temperature=2
    ),
    "the teacher's Linear.weight has 4 columns": lambda: kloss.divergence(
        HEAD, kloss.Linear(X, torch.zeros(7, 4)), "jsd"
    ),
    "Linear.weight_grad overlaps Linear.weight": lambda: adding().backward(),
    "needs stored logits": lambda: kloss.cross_entropy(HEAD, Y, inplace=True),
    "this call needs at least": lambda: kloss.cross_entropy(HEAD, Y, workspace_budget=10),
    "workspace_budget is -1": lambda: kloss.cross_entropy(HEAD, Y, workspace_budget=-1),
    "Linear.weight is bfloat16": lambda: kloss.cross_entropy(kloss.Linear(X, X[0].bfloat16()), Y),
    "weight_grad is torch.float32 of shape (5, 7)": lambda: adding(torch.zeros(5, 7)),
    "weight_grad is torch.float16": lambda: adding(torch.zeros(7, 5).half()),
    "strides (1, 7)": lambda: adding(torch.zeros(5, 7).T),
    "the weight requires no gradient": lambda: adding(torch.zeros(7, 5), trained=False),
    "not the teacher": lambda: kloss.divergence(
        HEAD, kloss.Linear(X, HEAD.weight, keep=True), "jsd"
    ),
    "weight has rank 3": lambda: kloss.cross_entropy(kloss.Linear(X, X), Y),
    "kind is 'kl'": lambda: kloss.divergence(X, X, "kl"),
    "teacher has 4 columns": lambda: kloss.divergence(X, X[..., :4], "jsd"),
    "probabilities take only one temperature": lambda: kloss.divergence(
        X, kloss.Probabilities(X), "jsd", teacher_transform=kloss.Transform(2)
    ),
    "need a teacher": lambda: kloss.objective(X, Y, kind="jsd"),
    "kind is None; it must be one of 'cross_entropy'": lambda: kloss.objective(X, Y, X),
    "a term is 'loss'": lambda: kloss.objective(X, Y, rows=["loss"]),
    "takes no reduction": lambda: kloss.token_terms(X, Y, reduction="sum"),
    "kloss: target is float32": lambda: liger.liger_cross_entropy(X, Y.float()),
    "kloss: lse_square_scale is inf": lambda: liger.liger_cross_entropy(
        X, Y, lse_square_scale=1e999
    ),
    "kloss: ce_weight has 2": lambda: liger.liger_fused_linear_cross_entropy(
        X, HEAD.weight, Y, ce_weight=torch.ones(2)
    ),
    "kloss: teacher_weight has 4": lambda: liger.liger_fused_linear_jsd(
        X, HEAD.weight, X, torch.zeros(7, 4)
    ),
    "kloss: inp is float64": lambda: transformer_engine.parallel_cross_entropy(X.double(), Y),
    "kloss: target holds 5": lambda: megatron.vocab_parallel_cross_entropy(X, Y + 5),
    "vmap over nothing": lambda: torch.vmap(kloss.cross_entropy)(X[:0], Y[:0]),
    "init_process_group first": lambda: kloss.Shard(0),
}


@pytest.mark.filterwarnings("ignore::kloss.UsageWarning")
@pytest.mark.parametrize("text", REFUSALS)
def test_a_mistake_is_named(text):
    with pytest.raises((ValueError, TypeError), match=re.escape(text)) as error:
        REFUSALS[text]()
    assert not re.search(r"::|\b(logits|targets|objective|outputs|gradient)\.\w", str(error.value))
    assert kloss.cross_entropy(X, Y) == pytest.approx(1.609438)


def test_what_check_reports_has_no_cpp_name():
    error = kloss.ArgumentError("`kloss::Context::check`: `targets.labels` holds 5 in row 1")
    assert str(error) == "kloss: labels holds 5 in row 1"


def test_a_wrapper_renames_the_arguments_and_not_the_prose():
    with pytest.raises(kloss.ArgumentError) as caught:
        kloss.cross_entropy(X, Y[None])
    caught.value.rename({"labels": "target", "logits": "input"})
    assert re.match(r"kloss: target has the leading shape .* of the logits", str(caught.value))
    caught.value.rename({"target": "tokens"})
    assert str(caught.value).startswith("kloss: tokens has")
