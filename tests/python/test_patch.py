"""kloss.patch on transformers models, against their unpatched selves."""

import collections
import copy
import dataclasses
import inspect
import pickle

import accelerate
import kloss
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from families import VOCABULARY, assert_same_step, batch, outcome, step, tiny
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map_only

FUSED = "llama gpt2 qwen3 gemma2 granite cohere phi mixtral falcon_h1 recurrent_gemma bart mamba"


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *[("causal", name) for name in FUSED.split()],
        ("multimodal", "gemma3"),
        ("multimodal", "llava"),
    ],
)
def test_a_family_is_fused(device, kind, family):
    model, inputs = tiny(family, kind).to(device), batch(device)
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
        ("bamba", lambda model: None, "it uses them for logsumexp"),
        ("llama", with_hook, "it has hooks"),
        ("llama", with_other_head, "its forward is neither"),
        ("llama", with_other_loss, "its loss function has been replaced"),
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
    assert logits is None


def test_all_but_training_with_labels_is_as_before():
    model, inputs = tiny("gemma2"), batch()
    tokens = inputs["input_ids"]

    def results():
        found = [model.train()(tokens).logits]
        with torch.no_grad():
            found.append(model(**inputs).logits)
        found += model.eval()(**inputs)[:2]
        return [*found, model.generate(tokens, max_new_tokens=3, do_sample=False)]

    expected, signature = results(), inspect.signature(model.forward)
    kloss.patch(model)
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    assert inspect.signature(model.forward) == signature


def test_unpatch_leaves_nothing_behind_even_after_an_error():
    model, inputs = tiny("llama"), batch()
    before = [set(vars(each)) for each in model.modules()]
    kloss.patch(kloss.patch(model), skip_dropped_rows=True)
    assert model(**inputs).logits is None
    with pytest.raises(ValueError, match="labels holds 999"):
        model(**inputs | {"labels": torch.full((2, 12), 999)})
    with pytest.raises(IndexError):
        model(**inputs | {"input_ids": torch.full((2, 12), 999)})
    assert kloss.unpatch(kloss.unpatch(model))(**inputs).logits is not None
    assert [set(vars(each)) for each in model.modules()] == before


def test_unpatch_under_another_wrapper():
    model, inputs = kloss.patch(tiny("llama")), batch()
    inner = model.forward
    model.forward = lambda **named: inner(**named)
    assert kloss.unpatch(model)(**inputs).logits is not None
    assert kloss.patch(model)(**inputs).logits is None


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
    assert actual[0].logits is None and model.lm_head.weight.grad is None


def test_a_replica_of_data_parallel_calls_its_own_parts():
    model, inputs = kloss.patch(tiny("llama")), batch()
    other = tiny("llama")
    replica = model._replicate_for_data_parallel()
    replica.model, replica.lm_head = other.model, other.lm_head
    found = replica(**inputs)
    torch.testing.assert_close(found.loss, other(**inputs).loss)
    assert found.logits is None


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
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
)
@pytest.mark.filterwarnings("ignore:.*embedding:UserWarning")
def test_peft_before_or_after(config, first):
    base, inputs = tiny("granite"), batch()
    torch.manual_seed(2)
    expected = step(peft.get_peft_model(copy.deepcopy(base), config()).train(), inputs)
    torch.manual_seed(2)
    model = peft.get_peft_model(kloss.patch(base) if first else base, config()).train()
    actual = step(model if first else kloss.patch(model), inputs)
    assert_same_step(actual, expected)
    assert actual[0].logits is None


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
    assert actual[0].logits is None


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_compile(device, family):
    model, inputs = tiny(family).to(device), batch(device)
    expected = step(model, inputs)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=torch.__version__ >= "2.16", backend=counter)
    actual = step(model, inputs, kloss.patch(compiled))
    assert_same_step(actual, expected)
    assert actual[0].logits is None
    assert counter.frame_count == 1


def test_trainer_with_accumulation_and_evaluation(tmp_path):
    inputs = batch(rows=16)
    data = [{name: each[row] for name, each in inputs.items()} for row in range(16)]

    def train(model):
        options = transformers.TrainingArguments(
            *(tmp_path,),
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=3,
            optim="sgd",
            learning_rate=0.1,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(model, options, train_dataset=data)
        loss = trainer.train().training_loss
        return loss, trainer.predict(data[:2]).predictions, list(model.parameters())

    model = tiny("granite")
    torch.testing.assert_close(
        train(kloss.patch(copy.deepcopy(model))), train(model), rtol=1e-4, atol=1e-5
    )


class Custom(transformers.LlamaForCausalLM):
    """Remote code takes its loss in many ways."""

    outputs_of = transformers.modeling_outputs.CausalLMOutput

    def forward(self, input_ids, labels, **_):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        loss = self.loss_of(logits, labels)
        return self.outputs_of(loss, logits)


def shifted(logits, labels, **options):
    logits = logits[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels[:, 1:].reshape(-1), **options)


def masked_in_place(logits, labels):
    earlier = logits * 2
    logits[:, :, 1:3] = -30
    return shifted(logits, labels) + shifted(earlier, labels)


def changed_by_another_name(logits, labels):
    other = logits
    other /= 2
    return shifted(logits, labels)


def partly_without_gradient(logits, labels):
    with torch.no_grad():
        other = logits * 2
    return shifted(logits, labels) + shifted(other, labels)


def changed_behind_autograd(logits, labels):
    logits.data = logits.data * 3
    return shifted(logits, labels)


def hooked_before_the_loss(logits, labels):
    logits.register_hook(lambda gradient: gradient.clamp(-0.001, 0.001))
    return shifted(logits, labels)


def changed_through_a_view(logits, labels):
    logits[:, 1:].mul_(3)
    return shifted(logits, labels)


@pytest.mark.parametrize(
    ("loss_of", "fused"),
    [
        (lambda x, y: shifted(x, y, label_smoothing=0.25, weight=torch.arange(160.0)), True),
        (lambda x, y: shifted(3 * (x / 2).tanh().float() * 2, y, reduction="none").mean(), True),
        (lambda x, y: torch.nn.CrossEntropyLoss()(x[y != -100].to(y.device), y[y != -100]), True),
        (lambda x, y: F.cross_entropy(x[:, :, :150].flatten(0, 1), y.flatten()), True),
        (lambda x, y: F.cross_entropy(x[1], y[1]) + shifted(x * 2, y), True),
        (lambda x, y: F.cross_entropy(x.transpose(1, 2), y), False),
        (lambda x, y: F.cross_entropy(x[..., 2:].flatten(0, 1), y.flatten()), False),
        (lambda x, y: F.cross_entropy(x[1], torch.full((12, 160), 1 / 160)), False),
        (lambda x, y: shifted(x * -1, y), False),
        (lambda x, y: shifted(x.tanh().tanh(), y), False),
        (lambda x, y: shifted(1 - x * torch.arange(160) / 160, y), False),
        (lambda x, y: shifted(x, y) + torch.cat([x, x]).square().mean(), False),
        (lambda x, y: shifted(x, y) + (x.exp().mean() if torch.is_tensor(x) else 0), False),
        (lambda x, y: shifted(tree_map_only(torch.Tensor, lambda t: t / 2, x), y), True),
        (lambda x, y: shifted(x, y) * x.requires_grad * x.numel() / len(x), True),
        (hooked_before_the_loss, False),
        (masked_in_place, False),
        (changed_through_a_view, False),
        (changed_by_another_name, False),
        (changed_behind_autograd, False),
        (partly_without_gradient, False),
    ],
)
def test_any_way_to_the_loss(loss_of, fused):
    model, inputs = Custom(tiny("llama").config), batch()
    model.loss_of = loss_of
    assert (outcome(model, inputs, step(model, inputs)) is None) == fused


def test_a_loss_that_would_lose_its_gradient_is_refused():
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            return logits.sum()

    model = kloss.patch(Custom(tiny("llama").config))
    for model.loss_of in (Own.apply, lambda x, y: x.mean() + Own.apply(x, y)):
        with pytest.raises(RuntimeError, match="an autograd function of its own"):
            model(**batch())


@pytest.mark.parametrize("late", [lambda x: x.register_hook(torch.neg), torch.Tensor.retain_grad])
def test_a_hook_that_comes_too_late_to_act_is_refused(late):
    model = kloss.patch(Custom(tiny("llama").config))
    model.loss_of = lambda x, y: (shifted(x, y), late(x))[0]
    with pytest.raises(RuntimeError, match="after it has taken their loss"):
        model(**batch())


def keeping_its_logits():
    model, kept = Custom(tiny("llama").config), []
    model.loss_of = lambda x, y: (kept.append(x), shifted(x, y))[1]
    return model, kept


def test_logits_that_the_model_kept_last_until_the_weight_changes():
    (model, kept), inputs = keeping_its_logits(), batch()
    model(**inputs)
    kloss.patch(model)
    for _ in range(2):
        model(**inputs).loss.backward()
    assert torch.equal(kept[1], kept[0])
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert torch.equal(kept[1], kept[0])
    for use in (torch.Tensor.detach, lambda x: shifted(x, inputs["labels"])):
        with pytest.raises(RuntimeError, match="has changed since"):
            use(kept[2])


def test_a_compiled_models_logits_are_a_tensor_too():
    model, inputs = Custom(tiny("llama").config), batch()
    model.loss_of = lambda x, y: shifted(x * 2 if isinstance(x, torch.Tensor) else x, y)
    expected = step(model, inputs)
    torch.compiler.reset()
    actual = step(model, inputs, torch.compile(kloss.patch(model), backend="aot_eager"))
    assert_same_step(actual, expected)
    assert actual[0].logits is None


def test_logits_that_a_compiled_model_kept_are_refused():
    model, kept = keeping_its_logits()
    torch.compiler.reset()
    torch.compile(kloss.patch(model), backend="aot_eager")(**batch())
    with pytest.raises(RuntimeError, match="these logits were not stored"):
        kept[0].detach()


def test_outputs_of_any_kind_keep_what_they_hold():
    def with_extras(loss, logits):
        outputs = transformers.modeling_outputs.CausalLMOutput(loss, logits)
        outputs["more"], outputs.note = loss, "kept"
        return outputs

    model = kloss.patch(Custom(tiny("llama").config))
    model.loss_of = shifted
    names = ["loss", "logits"]
    for model.outputs_of in (
        collections.namedtuple("Pair", names),
        dataclasses.make_dataclass("Pair", names),
        with_extras,
    ):
        outputs = model(**batch())
        assert outputs.loss > 0 and outputs.logits is None
    assert outputs["more"] is outputs.loss and outputs.note == "kept"


@pytest.mark.parametrize("first", [False, True])
def test_a_copy_under_accelerates_autocast_runs_itself(first):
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
        assert outputs.logits is None and model.lm_head.weight.grad is None
        assert gradients["lm_head.weight"].any()
        assert "labels" in inspect.signature(other.forward).parameters
        assert kloss.patch(model)(**inputs).logits is None
        unwrapped = accelerator.unwrap_model(other, keep_fp32_wrapper=False)
        torch.testing.assert_close(unwrapped(**inputs).loss, outputs.loss, rtol=0.01, atol=0)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def test_a_patch_that_was_displaced_can_be_made_again():
    model = kloss.patch(tiny("llama"))
    del model.forward
    assert kloss.patch(model)(**batch()).logits is None


def test_a_model_without_a_head_is_refused():
    for model in (torch.nn.Linear(2, 2), tiny("llama").model, "gpt2"):
        with pytest.raises(TypeError, match="with a language-model head"):
            kloss.patch(model)
