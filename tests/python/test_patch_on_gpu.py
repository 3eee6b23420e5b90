"""What a patched model does only on a GPU."""

import copy

import accelerate
import kloss
import pytest
import torch
from families import assert_same_step, batch, is_lazy, step, tiny
from kloss._models import model_call
from oracle import DEVICES

pytestmark = pytest.mark.skipif("cuda" not in DEVICES, reason="it needs a GPU")


@pytest.mark.parametrize(("family", "kind"), [("granite", "causal"), ("bart", "encoder-decoder")])
@pytest.mark.parametrize(("kept", "rows"), [(0, 256), (5, 512), (12, 1200)])
def test_prompt_rows_never_reach_the_library(monkeypatch, family, kind, kept, rows):
    model, inputs = tiny(family, kind).cuda(), batch("cuda", rows=100)
    inputs["labels"][:, : 12 - kept] = -100
    inputs["labels"][0, -1] = 3
    expected, seen, loss = step(model, inputs), [], model_call.cross_entropy
    monkeypatch.setattr(
        model_call,
        "cross_entropy",
        lambda layer, *more, **named: seen.append(layer.shape[0]) or loss(layer, *more, **named),
    )
    assert_same_step(step(kloss.patch(model), inputs), expected)
    step(kloss.patch(model, skip_dropped_rows=False), inputs)
    assert seen == [rows, 1200]


def test_labels_that_the_model_changes_are_not_taken_for_the_counted_ones():
    model, inputs = tiny("llama").cuda(), batch("cuda", rows=100)

    def run(**named):
        labels = torch.full_like(named["labels"], -100)
        hook = model.model.register_forward_hook(
            lambda *_: labels.copy_(named["labels"]) is None or None
        )
        outputs = model(**named | {"labels": labels})
        hook.remove()
        return outputs

    expected = step(model, inputs, run)
    kloss.patch(model)
    assert_same_step(step(model, inputs, run), expected)


def test_the_host_does_not_wait_for_the_models_layers():
    model, inputs = kloss.patch(tiny("llama").cuda()), batch("cuda", rows=100)
    inputs["labels"][:, :8] = -100
    model.model.register_forward_hook(lambda *_: torch.cuda._sleep(1 << 30))
    # CUDA waits as it loads each kernel, so only the second round shows it.
    for _ in range(2):
        torch.cuda.synchronize()
        outputs = model(**inputs)
        outputs.logits.argmax(-1)
        (outputs.loss + kloss.cross_entropy(outputs.logits, inputs["labels"])).backward()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_a_head_on_another_device_than_the_outputs():
    model, inputs = tiny("granite"), batch()
    expected = model(**inputs)
    places = {"model": "cpu", "lm_head": 0}
    model = kloss.patch(accelerate.dispatch_model(model, places, main_device="cpu"))
    actual = model(**inputs)
    assert actual.logits.is_cpu and actual.logits.deferred.layer.weight.is_cuda
    found = [
        (x.loss, x.logits.argmax(-1), kloss.token_terms(x.logits, inputs["labels"]).entropy)
        for x in (actual, expected)
    ]
    torch.testing.assert_close(*found)
    assert is_lazy(actual.logits)
    torch.testing.assert_close(actual.logits, expected.logits)


@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_data_parallel():
    plain, inputs = tiny("granite").cuda(), batch("cuda")
    models = [torch.nn.DataParallel(x, [0, 0]) for x in (kloss.patch(copy.deepcopy(plain)), plain)]
    found = [model(**inputs) for model in models]
    assert found[0].logits is None
    torch.testing.assert_close(found[0].loss, found[1].loss)
    found = [model(inputs["input_ids"]).logits for model in models]
    torch.testing.assert_close(*found)
    for each in found:
        each.square().mean().backward()
    torch.testing.assert_close(*[model.module.lm_head.weight.grad for model in models])
