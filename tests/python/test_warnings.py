import warnings

import kloss
import pytest
import torch
from kloss.compat import fast_llm, liger

X = torch.randn(3, 5)
Y = torch.tensor([0, 1, 2])
TRAINED = torch.randn(3, 5, requires_grad=True)
HEAD = torch.randn(5, 5, requires_grad=True)

DOUBTFUL = [
    ("label_weight has no effect", lambda: kloss.objective(X, None, X, "jsd", label_weight=0.5)),
    ("ignore_index has no effect", lambda: kloss.objective(X, None, X, "jsd", ignore_index=0)),
    ("divergence_weight has no effect", lambda: kloss.objective(X, Y, divergence_weight=2)),
    ("beta has no effect", lambda: kloss.divergence(X, X, "forward_kl", beta=0.1)),
    ("beta has no effect", lambda: kloss.objective(X, Y, beta=0.1)),
]


@pytest.mark.parametrize(("text", "call"), DOUBTFUL)
def test_a_likely_mistake_warns_once_at_its_own_line(text, call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            call()
            warnings.simplefilter("ignore", DeprecationWarning)
    assert [(each.category, each.filename) for each in caught] == [(kloss.UsageWarning, __file__)]
    assert text in str(caught[0].message)


def test_a_compiled_call_warns_and_stays_one_graph():
    torch.compiler.reset()
    with pytest.warns(kloss.UsageWarning, match="label_weight has no effect") as caught:
        torch.compile(DOUBTFUL[0][1], fullgraph=True, backend="aot_eager")()
    assert [each.filename for each in caught if each.category is kloss.UsageWarning] == [__file__]


@pytest.mark.filterwarnings("error")
def test_deliberate_calls_and_the_drop_ins_are_quiet():
    with torch.no_grad():
        kloss.divergence(X, TRAINED, "jsd", beta=0.1)
    kloss.divergence(X[:, :4], X, "jsd", vocab_size=4)
    kloss.objective(X, None, X, "jsd", label_weight=0, distillation_temperature=2)
    liger.LigerFusedLinearJSDLoss(temperature=2)(TRAINED, HEAD, TRAINED, HEAD, Y)
    liger.liger_fused_linear_jsd(TRAINED, HEAD, TRAINED, HEAD)
    fast_llm.triton_entropy_loss_forward_backward(
        X, TRAINED, None, None, 1.0, target_format="logits"
    )
