"""kloss.frameworks.trl against TRL itself. .ci/frameworks installs that."""

import copy
import gc
import string

import kloss
import pytest
import tokenizers
import torch
import transformers
from families import VOCABULARY, batch, is_lazy, tiny
from kloss.frameworks import trl as adapter
from oracle import leaf

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def unpatched():
    yield
    adapter.unpatch()


def with_gradients(function, inputs, *rest):
    outputs = function.apply(*inputs, *rest)
    torch.manual_seed(1)
    trained = [each for each in outputs if each is not None and each.requires_grad]
    total = sum((each * torch.randn_like(each)).sum() for each in trained)
    flags = [each is not None and each.requires_grad for each in outputs]
    return outputs, flags, torch.autograd.grad(total, inputs)


def assert_as_trls(module, name, inputs, *rest, keep=False):
    expected = with_gradients(getattr(module, name), inputs, *rest)
    adapter.patch(keep=keep)
    torch.testing.assert_close(
        with_gradients(getattr(module, name), inputs, *rest), expected, rtol=1e-4, atol=2e-5
    )


def layer(device, rows=9, width=1500):
    return [leaf(*shape, device=device, spread=0.5) for shape in ((rows, 8), (width, 8), (width,))]


@pytest.mark.parametrize("rows", [0, 9])
@pytest.mark.parametrize("support", [None, 6, 1100])
@pytest.mark.parametrize("scores", [False, True])
def test_log_probs(device, rows, support, scores):
    targets = torch.randint(1500, (rows,), device=device)
    support_ids = score_ids = None
    if support:
        support_ids = torch.randint(-1, 1500, (rows, support), device=device)
        support_ids[:, 1], support_ids[:, 2], support_ids[:, 3] = targets, support_ids[:, 4], -1
    if scores:
        score_ids = torch.stack([targets, targets * 0 - 1, targets], -1)
        score_ids = score_ids if support is None else support_ids[:, 1:5]
    outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")[: 1 if scores else 4]
    rest = (targets, 0.75, 512, 5.0, 0.5, outputs, support_ids, score_ids)
    assert_as_trls(
        trl.trainer.utils, "_ChunkedLogProbFunction", layer(device, rows), *rest, keep=scores
    )


@pytest.mark.parametrize("beta", [0.0, 0.25, 1.0])
def test_divergence(device, beta):
    from trl.trainer import distillation_trainer

    teacher = [each.detach() for each in layer(device)]
    rest = (*teacher, beta, 2.0, 0.5, 5.0, 1.5, None)
    assert_as_trls(distillation_trainer, "ChunkedDivergenceFunction", layer(device), *rest)


@pytest.mark.parametrize("keep", [False, True])
def test_both_seams_without_gradients(device, evaluation, keep):
    from trl.trainer import distillation_trainer

    student, teacher, targets = layer(device), layer(device), torch.arange(9, device=device)

    def results():
        with evaluation():
            return (
                trl.trainer.utils._ChunkedLogProbFunction.apply(*student, targets, 0.75, 512),
                distillation_trainer.ChunkedDivergenceFunction.apply(*student, *teacher, 0.5),
            )

    expected = results()
    adapter.patch(keep=keep)
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("support", [False, True])
def test_a_log_probability_near_0_keeps_its_relative_accuracy(device, support):
    targets, weight = torch.arange(8, device=device), 24 * torch.eye(50, 8, device=device)
    ids = torch.arange(10, device=device).expand(8, 10) if support else None
    adapter.patch()
    found = trl.trainer.utils._ChunkedLogProbFunction.apply(
        torch.eye(8, device=device), weight, None, targets, 1.0, 512, None, 1.0, (), ids
    )[0]
    expected = torch.full_like(found, -24).exp() * -(9 if support else 49)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


def test_an_unknown_seam_is_refused_with_the_version(monkeypatch):
    from trl.trainer import distillation_trainer

    original = trl.trainer.utils._ChunkedLogProbFunction
    with monkeypatch.context() as changes:
        changes.setattr(distillation_trainer.ChunkedDivergenceFunction, "forward", lambda ctx, x: x)
        with pytest.raises(
            RuntimeError, match=rf"does not know trl {trl.__version__}.*takes \(ctx, x\)"
        ):
            adapter.patch()
    monkeypatch.delattr(distillation_trainer, "ChunkedDivergenceFunction")
    with pytest.raises(RuntimeError, match="is missing"):
        adapter.patch()
    assert trl.trainer.utils._ChunkedLogProbFunction is original


def letters():
    names = ["<pad>", "<bos>", "<eos>", *string.printable]
    names += [f"<{index}>" for index in range(VOCABULARY - len(names))]
    model = tokenizers.models.BPE({name: index for index, name in enumerate(names)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="<pad>", eos_token="<eos>"
    )


def length_reward(completions, **_):
    return [float(sum(map(str.isalpha, each))) for each in completions]


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO", "Distillation"])
@pytest.mark.parametrize("line", [lambda model: adapter.patch(), kloss.patch], ids=["trl", "model"])
def test_a_trainer_takes_the_same_steps(device, tmp_path, monkeypatch, method, line):
    model, teacher = tiny("gemma2"), tiny("gemma2")
    for each in (model, teacher):
        each.config.use_cache = each.generation_config.use_cache = True
    prompts = {"prompt": [f"{index} and {index} is" for index in range(8)]}
    right, wrong = ([f" {factor * index}." for index in range(8)] for factor in (2, 3))
    columns, options, more = {
        "SFT": ({"completion": right}, {}, {}),
        "DPO": ({"chosen": right, "rejected": wrong}, {}, {"ref_model": teacher}),
        "GRPO": (
            {},
            {"max_completion_length": 6, "num_generations": 2},
            {"reward_funcs": length_reward},
        ),
        "Distillation": ({}, {"max_completion_length": 6}, {"teacher_model": teacher}),
    }[method]

    def train():
        config = getattr(trl, method + "Config")(
            output_dir=tmp_path,
            per_device_train_batch_size=4,
            max_steps=3,
            logging_steps=1,
            optim="sgd",
            learning_rate=0.05,
            bf16=False,
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to=[],
            **options,
        )
        trainer = getattr(trl, method + "Trainer")(
            model=copy.deepcopy(model),
            args=config,
            train_dataset=datasets.Dataset.from_dict(prompts | columns),
            processing_class=letters(),
            **copy.deepcopy(more),
        )
        trainer.train()
        names = ("loss", "grad_norm", "entropy", "mean_token_accuracy")
        log = [
            {name: each[name] for name in names if name in each}
            for each in trainer.state.log_history
        ]
        return log, [each.cpu() for each in trainer.model.parameters()]

    expected = train()
    assert not torch.equal(expected[1][0], next(model.parameters()))
    line(model)
    calls, evaluate = [], kloss._ops.request.evaluate
    monkeypatch.setattr(
        kloss._ops.request, "evaluate", lambda *given: calls.append(1) or evaluate(*given)
    )
    torch.testing.assert_close(train(), expected, rtol=1e-3, atol=1e-5)
    assert len(calls) >= 3


@pytest.mark.parametrize("first", [False, True])
def test_trl_uses_kloss_only_while_a_patched_model_lives(first):
    model, inputs = tiny("llama"), batch() | {"fused_lm_head": True}
    other = copy.deepcopy(model)
    for each in (kloss.patch(model) if first else model, other):
        trl.trainer.add_fused_lm_head(each)

    def uses_kloss(model):
        with torch.profiler.profile() as seen:
            model(**inputs)
        return any("Kloss" in each.name for each in seen.events())

    gc.collect()
    bystander = kloss.patch(tiny("llama"), z_loss=0.5)
    bystander.generate(inputs["input_ids"], max_new_tokens=1)
    assert not uses_kloss(other)
    assert uses_kloss(model if first else kloss.patch(model)) and uses_kloss(other)
    assert is_lazy(model(inputs["input_ids"]).logits)
    with pytest.raises(ValueError, match="cannot add z_loss under TRL"):
        uses_kloss(kloss.patch(model, z_loss=0.5))
    assert not uses_kloss(kloss.unpatch(model))


def test_a_compiled_model_turns_the_adapter_on():
    model = kloss.patch(tiny("llama"))
    trl.trainer.add_fused_lm_head(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    with torch.profiler.profile() as seen:
        compiled(**batch(), fused_lm_head=True)
    assert any(each.name == "kloss::forward" for each in seen.events())
