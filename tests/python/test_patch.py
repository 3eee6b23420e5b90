"""kloss.patch on transformers models, against their unpatched selves."""

import copy
import gc
import inspect
import itertools
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import kloss
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from families import (
    VOCABULARY,
    assert_same_step,
    batch,
    is_lazy,
    outcome,
    step,
    tiny,
    warnings_of_any_size,
    widths_of_products,
)

FUSED = "llama gpt2 qwen3 gemma2 granite cohere phi mixtral falcon_h1 recurrent_gemma bart mamba"


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *[("causal", name) for name in FUSED.split()],
        ("multimodal", "gemma3"),
        ("multimodal", "llava"),
        *[("encoder-decoder", name) for name in ("bart", "marian", "t5")],
        *[("masked", name) for name in ("bert", "esm")],
    ],
)
def test_a_family_is_fused(device, kind, family):
    model, inputs = tiny(family, kind, fills=family == "esm").to(device), batch(device)
    assert outcome(model, inputs, step(model, inputs)) is None


class Doubling(torch.nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


def with_hook(model):
    model.lm_head.register_forward_hook(lambda module, given, logits: logits.sin())


def with_other_head(model):
    model.lm_head = Doubling(64, VOCABULARY)


def with_other_loss(model):
    model.loss_function = lambda logits, labels, **_: logits.square().mean()


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("bamba", lambda model: None, "materialized for logsumexp"),
        ("llama", with_hook, "it has hooks"),
        ("llama", with_other_head, "its forward is neither"),
        ("llama", with_other_loss, "materialized for square"),
        ("llama", torch.nn.Module.double, "it is torch.float64"),
    ],
)
def test_what_cannot_be_fused_is_right_and_says_so_once(family, change, reason):
    model, inputs = tiny(family), batch()
    change(model)
    expected = step(model, inputs)
    assert reason in outcome(model, inputs, expected)
    assert_same_step(step(model, inputs), expected)


def test_a_fallback_takes_the_loss_for_stored_logits():
    model = tiny("llama")
    with_hook(model)
    with pytest.warns(kloss.UsageWarning):
        assert "KlossCall" in kloss.patch(model)(**batch()).loss.grad_fn.name()


@pytest.mark.parametrize(
    "more",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(7.5)},
        {"shift_labels": torch.randint(VOCABULARY, (2, 12))},
        {"ignore_index": -100, "output_hidden_states": True},
        {"logits_to_keep": 4, "labels": torch.randint(VOCABULARY, (2, 4))},
    ],
    ids=lambda more: next(iter(more)),
)
def test_the_arguments_of_the_loss_hold(more):
    model, inputs = tiny("llama", tie_word_embeddings=True), batch() | more
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert outcome(model, inputs, step(model, inputs)) is None


def test_positional_labels_and_a_tuple_as_output():
    model, inputs = tiny("llama"), batch()
    expected = model(**inputs).loss
    names = list(inspect.signature(model.forward).parameters)
    given = [inputs.get(name) for name in names[: names.index("labels") + 1]]
    loss, logits, *_ = kloss.patch(model)(*given, return_dict=False)
    torch.testing.assert_close(loss, expected)
    assert is_lazy(logits)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "mamba"])
@pytest.mark.parametrize("options", [{}, {"use_cache": True}, {"num_beams": 2}])
def test_generation_is_as_before(family, options):
    model, tokens = tiny(family).eval(), batch()["input_ids"]
    options = options | {"return_dict_in_generate": True, "output_logits": True}

    def results():
        found = model.generate(tokens, max_new_tokens=3, do_sample=False, **options)
        return found.sequences, found.logits, model.lm_head(torch.ones(2, 64))

    expected, signature = results(), inspect.signature(model.forward)
    kloss.patch(model)
    with warnings_of_any_size() as said:
        actual = results()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not said and type(actual[2]) is torch.Tensor
    assert inspect.signature(model.forward) == signature


@pytest.mark.parametrize("with_labels", [False, True])
def test_evaluation_stores_no_logits(device, evaluation, with_labels):
    model, inputs = tiny("gemma2").to(device).eval(), batch(device)
    inputs["labels"] = inputs["labels"] if with_labels else None
    with evaluation():
        expected, actual = model(**inputs), kloss.patch(model)(**inputs)
        assert torch.equal(actual.logits.argmax(-1), expected.logits.argmax(-1))
    torch.testing.assert_close(actual.loss, expected.loss)
    assert is_lazy(actual.logits) and not actual.logits.requires_grad
    assert torch.equal(actual.logits, expected.logits)


@pytest.mark.parametrize("change", [lambda model: None, with_hook])
def test_smoothing_and_z_loss_apply_to_the_models_own_loss(change):
    model, inputs = tiny("granite"), batch()
    change(model)
    labels = inputs["labels"][:, 1:]

    def plain(**named):
        outputs = model(**named)
        outputs.loss = kloss.cross_entropy(
            outputs.logits[:, :-1], labels, label_smoothing=0.25, z_loss=0.125
        )
        return outputs

    expected = step(model, inputs, plain)
    with warnings_of_any_size():
        actual = step(kloss.patch(model, label_smoothing=0.25, z_loss=0.125), inputs)
    assert_same_step(actual, expected)
    callers = [F.cross_entropy(each[0].logits[0, :-1], labels[0]) for each in (actual, expected)]
    torch.testing.assert_close(*callers)


def test_smoothing_that_would_have_no_effect_is_refused():
    model = tiny("llama")
    with_other_loss(model)
    with pytest.raises(ValueError, match="cannot add label_smoothing to the loss of Llama"):
        kloss.patch(model, label_smoothing=0.25)(**batch())


@pytest.mark.parametrize("other", [copy.copy, lambda _: torch.nn.Linear(64, VOCABULARY)])
def test_a_head_that_is_replaced_later_is_fused_too(other):
    model, inputs = kloss.patch(tiny("llama")), batch()
    model.lm_head = other(model.lm_head)
    actual = step(model, inputs)
    assert is_lazy(actual[0].logits)
    assert_same_step(actual, step(kloss.unpatch(model), inputs))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_device_map(tmp_path, first, place):
    model, inputs = tiny("granite"), batch()
    expected = step(copy.deepcopy(model), inputs)
    places = {"model": "cpu", "lm_head": place}
    model = kloss.patch(model) if first else model
    model = accelerate.dispatch_model(model, places, offload_dir=tmp_path, force_hooks=True)
    assert "_hf_hook" in vars(model.lm_head)
    actual = step(model if first else kloss.patch(model), inputs)
    assert is_lazy(actual[0].logits)
    if place == "disk":
        del expected[1]["lm_head.weight"]
    assert_same_step(actual, expected)
    assert type(kloss.unpatch(model)(**inputs).logits) is torch.Tensor


def test_another_thread_has_a_call_of_its_own():
    model, inputs, found = kloss.patch(tiny("llama")), batch(), []

    def meanwhile(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(model.lm_head, torch.ones(64)).result())
            found.append(pool.submit(model, **inputs).result())

    hook = model.model.register_forward_pre_hook(meanwhile)
    outputs = model(**inputs)
    assert type(found[0]) is torch.Tensor and found[1].loss == outputs.loss
    assert is_lazy(found[1].logits) and is_lazy(outputs.logits)


def test_another_patched_model_may_run_within_the_call():
    model, inputs = kloss.patch(tiny("llama"), z_loss=0.5), batch()
    expected, other = model(**inputs), kloss.patch(tiny("llama"))
    model.model.register_forward_hook(lambda *_: other(**inputs) and None)
    actual = model(**inputs)
    assert actual.loss == expected.loss and is_lazy(actual.logits)


def test_a_sixteen_bit_model_under_the_other_autocast():
    model, inputs = tiny("phi").half(), batch()
    with torch.autocast("cpu", torch.bfloat16):
        hidden = torch.randn(2, 12, 64).half()
        model.model.forward = lambda **_: transformers.modeling_outputs.BaseModelOutputWithPast(
            hidden
        )
        found = [model(**inputs).loss, kloss.patch(model)(**inputs).loss]
    torch.testing.assert_close(*found, rtol=0.004, atol=0)


def test_an_interrupt_anywhere_leaves_the_model_whole():
    model, inputs = kloss.patch(tiny("llama")), batch()
    expected = step(model, inputs)
    for place in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, place=place, events=events):
            code = frame.f_code
            is_ours = "_models" in code.co_filename and code.co_name != "<genexpr>"
            if is_ours and event == "return" and next(events) == place:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            model(**inputs)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        actual = step(model, inputs)
        assert actual[0].loss == expected[0].loss and is_lazy(actual[0].logits)
        assert type(model.lm_head(torch.ones(64))) is torch.Tensor
    assert place > 20


def test_del_frees_the_model_and_its_hidden_states_at_once():
    model, held = kloss.patch(tiny("llama")), []
    model.model.norm.register_forward_hook(lambda _, __, hidden: held.append(weakref.ref(hidden)))
    held += [weakref.ref(model), weakref.ref(model.lm_head.weight)]
    gc.disable()
    try:
        outputs = step(model, batch())[0]
        outputs.logits[:, 1:].sum()
        del model, outputs
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


def test_export_and_torch_func_get_real_logits():
    model, tokens = tiny("llama").eval(), batch()["input_ids"]
    expected, parameters = model(tokens).logits, dict(model.named_parameters())
    program = torch.export.export(kloss.patch(model), (tokens,), strict=False)
    assert torch.equal(program.module()(tokens).logits, expected)

    def loss(parameters):
        return torch.func.functional_call(model, parameters, tokens, {"labels": tokens}).loss

    for model.training in (False, True):
        with warnings_of_any_size():
            found = torch.func.grad(loss)(parameters)["lm_head.weight"]
        torch.testing.assert_close(
            found, *torch.autograd.grad(loss(parameters), model.lm_head.weight)
        )


def test_unpatch_leaves_nothing_behind_even_after_an_error():
    model, inputs = tiny("llama"), batch()
    model(**inputs)
    before = [set(vars(each)) for each in model.modules()]
    kloss.patch(kloss.patch(model), skip_dropped_rows=True)
    assert is_lazy(model(**inputs).logits)
    with pytest.raises(ValueError, match="labels holds 999"):
        model(**inputs | {"labels": torch.full((2, 12), 999)})
    with pytest.raises(IndexError):
        model(**inputs | {"input_ids": torch.full((2, 12), 999)})
    assert type(kloss.unpatch(kloss.unpatch(model))(**inputs).logits) is torch.Tensor
    assert not model.model._forward_pre_hooks
    assert [set(vars(each)) for each in model.modules()] == before


def test_unpatch_under_another_wrapper():
    model, inputs = kloss.patch(tiny("llama")), batch()
    inner = model.forward
    model.forward = lambda **named: inner(**named)
    assert type(kloss.unpatch(model)(**inputs).logits) is torch.Tensor
    assert is_lazy(kloss.patch(model)(**inputs).logits)


@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
)
def test_a_copy_is_patched_and_trains_itself(copied):
    model, inputs = tiny("llama"), batch()
    expected = step(copy.deepcopy(model), inputs)
    actual = step(copied(kloss.patch(model)), inputs)
    assert_same_step(actual, expected)
    assert is_lazy(actual[0].logits) and model.lm_head.weight.grad is None


def test_a_replica_of_data_parallel_calls_its_own_parts():
    model, inputs = kloss.patch(tiny("llama")), batch()
    other = tiny("llama")
    replica = model._replicate_for_data_parallel()
    replica.model, replica.lm_head = other.model, other.lm_head
    found = replica(**inputs)
    torch.testing.assert_close(found.loss, other(**inputs).loss)
    assert found.logits is None
    head = model.lm_head._replicate_for_data_parallel()
    head.weight, head.bias = other.lm_head.weight, None
    assert torch.equal(head(torch.ones(64)), other.lm_head(torch.ones(64)))


def test_saving_and_loading(tmp_path):
    model, inputs = kloss.patch(tiny("llama")), batch()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert_same_step(step(model, inputs), step(loaded, inputs))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False),
        lambda: peft.LoraConfig(
            target_modules=["lm_head"], lora_dropout=0.25, init_lora_weights=False
        ),
        lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
        lambda: peft.LoraConfig(
            target_modules=["q_proj"], trainable_token_indices={"lm_head": [3, 7]}
        ),
        lambda: peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3, 7]),
        lambda: peft.TrainableTokensConfig(token_indices=[3, 7], init_weights=False),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
)
@pytest.mark.filterwarnings("ignore:.*embedding:UserWarning")
def test_peft_before_or_after(config, first):
    is_tied = isinstance(getattr(config(), "trainable_token_indices", []), list)
    base, inputs = tiny("granite", tie_word_embeddings=is_tied), batch()
    torch.manual_seed(2)
    expected = step(peft.get_peft_model(copy.deepcopy(base), config()).train(), inputs)
    torch.manual_seed(2)
    model = peft.get_peft_model(kloss.patch(base) if first else base, config()).train()
    actual = step(model if first else kloss.patch(model), inputs)
    assert_same_step(actual, expected)
    assert is_lazy(actual[0].logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, inputs = tiny("qwen3"), batch()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert outcome(model, inputs, step(model, inputs)) is None


@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bits(device, autocast):
    model, inputs = tiny("gemma2").to(device), batch(device)
    if not autocast:
        model.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        expected = step(model, inputs)
        actual = step(kloss.patch(model), inputs)
    assert_same_step(actual, expected, share=0.04)
    assert is_lazy(actual[0].logits)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.skipif(torch.__version__ < "2.16", reason="older versions refuse fullgraph=True")
def test_one_graph(device, family):
    model, inputs = tiny(family).to(device), batch(device)
    expected = step(model, inputs)
    torch.compiler.reset()
    compiled = kloss.patch(torch.compile(model, fullgraph=True, backend="aot_eager"))
    step(model, inputs, compiled)
    with widths_of_products() as widths:
        actual = step(model, inputs, compiled)
    assert_same_step(actual, expected)
    assert actual[0].logits is None and 64 in widths and VOCABULARY not in widths
    torch.testing.assert_close(compiled(inputs["input_ids"]).logits, expected[0].logits)


@pytest.mark.parametrize("with_labels", [False, True])
def test_a_compiled_models_logits_take_a_loss_of_the_callers(device, with_labels):
    model, inputs = tiny("gemma2").to(device), batch(device)
    labels = inputs["labels"] if with_labels else inputs.pop("labels")

    def with_loss(model):
        def call(**named):
            outputs = model(**named)
            outputs.loss = -kloss.token_terms(outputs.logits[:, 1:], labels[:, 1:]).log_prob.sum()
            return outputs

        return call

    expected = step(model, inputs, with_loss(model))
    torch.compiler.reset()
    options = {"backend": "aot_eager"}
    inner = with_loss(torch.compile(kloss.patch(model), **options))
    for call in (inner, torch.compile(with_loss(model), **options)):
        step(model, inputs, call)
        with widths_of_products() as widths:
            actual = step(model, inputs, call)
        assert_same_step(actual, expected)
        assert is_lazy(actual[0].logits) and VOCABULARY not in widths
    outputs = inner(**inputs)
    torch.optim.SGD(model.parameters(), 1.0).step()
    with pytest.raises(RuntimeError, match="has changed since"):
        outputs.logits.argmax(-1)


def test_a_head_that_peft_replaced_is_compiled():
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model, inputs = peft.get_peft_model(kloss.patch(tiny("llama")), config).train(), batch()
    torch.compiler.reset()
    actual = step(model, inputs, torch.compile(model, backend="aot_eager"))
    assert is_lazy(actual[0].logits)
    assert_same_step(actual, step(kloss.unpatch(model), inputs))


@pytest.mark.parametrize("first", [False, True])
def test_it_survives_accelerates_wrapping_unwrapping_and_pickling(first):
    accelerator, model, inputs = accelerate.Accelerator(cpu=True), tiny("llama"), batch()
    accelerator.native_amp, accelerator.state._mixed_precision = True, "bf16"
    try:
        model = (
            accelerator.prepare(kloss.patch(model))
            if first
            else kloss.patch(accelerator.prepare(model))
        )
        other = copy.deepcopy(model)
        outputs, gradients = step(other, inputs)
        assert is_lazy(outputs.logits) and model.lm_head.weight.grad is None
        assert gradients["lm_head.weight"].any()
        assert "labels" in inspect.signature(other.forward).parameters
        assert is_lazy(kloss.patch(model)(**inputs).logits)
        copies = [pickle.loads(pickle.dumps(other))]
        copies += [accelerator.unwrap_model(x, keep_fp32_wrapper=False) for x in (other, model)]
        for each in [*copies, pickle.loads(pickle.dumps(model))]:
            found, gradients = step(each, inputs)
            torch.testing.assert_close(found.loss, outputs.loss, rtol=0.01, atol=0)
            assert is_lazy(found.logits) and gradients["lm_head.weight"].any()
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def test_a_patch_that_was_displaced_can_be_made_again():
    model = kloss.patch(tiny("llama"))
    del model.forward
    assert is_lazy(kloss.patch(model)(**batch()).logits)


def test_a_model_without_a_head_is_refused():
    for model in (torch.nn.Linear(2, 2), tiny("llama").model, "gpt2"):
        with pytest.raises(TypeError, match="with a language-model head"):
            kloss.patch(model)
